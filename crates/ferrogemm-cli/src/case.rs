//! The arguments that name a product to time, explain or tune.

use std::ffi::OsStr;
use std::num::NonZeroU32;
use std::str::FromStr;

use clap::builder::{PossibleValue, TypedValueParser};
use ferrogemm::internals::{AnyProduct, Output, Part, ProductCase, ProductKind};
use ferrogemm::{Device, Tensor};

/// The kinds that `bench` times and `doctor` checks unless told otherwise.
pub const USUAL_KINDS: [ProductKind; 3] = [ProductKind::FP8, ProductKind::WGRAD, ProductKind::BF16];

/// Reads any kind of product, and lists the named ones in the help.
#[derive(Clone)]
pub struct KindParser;

impl TypedValueParser for KindParser {
    type Value = ProductKind;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<ProductKind, clap::Error> {
        ProductKind::from_str.parse_ref(command, argument, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(ProductKind::NAMED.iter().map(|named| PossibleValue::new(named.0))))
    }
}

/// M, N and K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(pub [usize; 3]);

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = |part: &str| Some(part.parse::<NonZeroU32>().ok()?.get() as usize);
        match text.split(['x', 'X', ',']).map(size).collect::<Vec<_>>()[..] {
            [Some(m), Some(n), Some(k)] => Ok(Self([m, n, k])),
            _ => Err("expected MxNxK with sizes from 1 to 2^32 - 1, such as 4096x7168x2048"),
        }
    }
}

#[derive(clap::Args)]
pub struct Grouping {
    /// Make it a grouped product. M, or for wgrad K, is then that of the mean group
    #[arg(long, value_name = "COUNT", requires = "shapes", value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    groups: Option<u32>,
}

impl Grouping {
    pub fn case(&self, kind: ProductKind, Shape(shape): Shape) -> ProductCase {
        ProductCase { kind, shape, groups: self.groups.map(|count| count as usize) }
    }
}

/// The product and its output, with no memory behind them.
///
/// # Safety
/// They must only be planned for, and never run.
pub unsafe fn without_memory(
    case: &ProductCase,
) -> ferrogemm::Result<(AnyProduct<'static>, Tensor<'static>)> {
    let placeholder = |slot: usize, Output { dtype, shape }: &Output| {
        let stride = |axis: usize| {
            shape[axis..].iter().fold(1, |step: usize, &size| step.saturating_mul(size))
        };
        let strides: Vec<_> = (1..=shape.len()).map(stride).collect();
        // SAFETY: passed on from the caller. Slots lie far apart.
        unsafe {
            Tensor::from_raw_parts(
                (slot as u64 + 1) << 59,
                *dtype,
                Device::Cuda(0),
                shape,
                &strides,
            )
        }
    };
    let inputs = case.inputs()?;
    let view = |part: Part| {
        let slot = inputs.iter().position(|input| input.0 == part).expect("it is an input");
        placeholder(slot, &inputs[slot].1)
    };
    Ok((case.product(view)?, placeholder(inputs.len(), &case.output())?))
}
