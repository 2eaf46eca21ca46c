//! What a case changes about a plain product whose calls run back to back.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::ProductCase;

use crate::noise::noise;

/// The rows that groups are padded to under [`Condition::Padded`].
pub const PADDING: usize = 128;
/// The spread of log-normal group sizes under real routing.
const SKEW: f32 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Plain,
    /// No call starts under the one before it, as after another library's kernel.
    Alone,
    /// BF16 activations go through `linear`.
    Linear,
    /// Groups have log-normal sizes.
    Skewed,
    /// They also have four times the size that the planner is told.
    Underrated,
    /// They are even, and have a quarter of that size.
    Overrated,
    /// They are skewed, and have labels, and padding that is zeroed.
    Padded,
}

const NAMES: [(&str, Condition); 7] = [
    ("plain", Condition::Plain),
    ("alone", Condition::Alone),
    ("linear", Condition::Linear),
    ("skewed", Condition::Skewed),
    ("underrated", Condition::Underrated),
    ("overrated", Condition::Overrated),
    ("padded", Condition::Padded),
];

impl Condition {
    pub fn needs_groups_of_rows(self) -> bool {
        matches!(self, Self::Skewed | Self::Underrated | Self::Overrated | Self::Padded)
    }

    /// The product's offsets, or under [`Condition::Padded`] the labels of all its rows.
    pub fn entries(self, product: &ProductCase) -> Vec<i32> {
        if !self.needs_groups_of_rows() || self == Self::Overrated {
            return product.offsets();
        }
        let (groups, mean) = (product.groups.unwrap_or(1), product.shape[0]);
        let popularity: Vec<f32> =
            (0..groups).map(|group| (SKEW * noise(mean * 1000 + group)).exp()).collect();
        let rows_for_one = (groups * mean) as f32 / popularity.iter().sum::<f32>();
        let sizes = popularity.iter().map(|share| (share * rows_for_one * 0.999) as usize);
        if self == Self::Padded {
            let rows = |(group, size): (usize, usize)| {
                (0..size.next_multiple_of(PADDING))
                    .map(move |row| if row < size { group as i32 } else { -1 })
            };
            return sizes.enumerate().flat_map(rows).collect();
        }
        let ends = sizes.scan(0, |end, size| {
            *end += size as i32;
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let known = NAMES.iter().find(|(name, _)| *name == word);
        known.map(|&(_, condition)| condition).ok_or_else(|| {
            format!("expected one of {}, got {word:?}", NAMES.map(|(name, _)| name).join(", "))
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(NAMES[*self as usize].0)
    }
}
