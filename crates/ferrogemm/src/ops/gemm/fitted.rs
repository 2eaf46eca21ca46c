//! What the cost models that `ferrogemm-sweep` fits have in common.

pub(super) const CLOCKS_PER_MICROSECOND: f32 = 1750.0;

macro_rules! cost_model {
    ($model:ident { $($(#[$doc:meta])* $name:ident: $value:expr,)* }) => {
        /// The coefficients of an estimate, in clocks unless they say otherwise.
        #[derive(Clone, Copy, Debug)]
        pub struct $model {
            $($(#[$doc])* $name: f32,)*
        }

        impl $model {
            /// As `ferrogemm-sweep fit` found them.
            pub const FITTED: Self = Self { $($name: $value,)* };

            /// Every coefficient with its name.
            pub fn coefficients(&mut self) -> Vec<(&'static str, &mut f32)> {
                vec![$((stringify!($name), &mut self.$name),)*]
            }
        }
    };
}
pub(super) use cost_model;

/// A maximum that is somewhat larger when other terms come close.
pub(super) fn soft_max<const N: usize>(terms: [f32; N], sharpness: f32) -> f32 {
    let largest = terms.into_iter().fold(f32::MIN_POSITIVE, f32::max);
    largest
        * terms
            .iter()
            .map(|term| (term / largest).powf(sharpness))
            .sum::<f32>()
            .powf(sharpness.recip())
}
