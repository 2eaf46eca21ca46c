//! Tokens that Hopper's kernel gathers or quantizes itself, which spares a pass over them.

use super::gating::Gating;
use crate::DType;
use crate::format::SCALE_BLOCK;
use crate::kernel::has_vectors;
use crate::tensor::Matrices;

/// Every block quantizes all tokens for itself, which stays hidden behind the weights up to here.
pub(crate) const MOST_QUANTIZED_TOKENS: usize = 16;
/// The values that one lane quantizes.
const CHUNK: usize = 16;

/// What a kernel does to make rows of block FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Feed {
    /// Copies them from quantized tokens.
    Gather,
    /// Quantizes tokens of this type.
    Quantize(DType),
    /// Takes the SwiGLU of FP32 gates and ups, and quantizes that.
    Activate,
}

impl Feed {
    /// The type of the values that are quantized.
    pub fn token_type(self) -> Option<DType> {
        match self {
            Self::Gather => None,
            Self::Quantize(dtype) => Some(dtype),
            Self::Activate => Some(DType::F32),
        }
    }

    /// Whether a kernel can read `k` columns of these values.
    pub fn can_read(self, values: &Matrices, k: usize) -> bool {
        k > 0 && has_vectors(values, k, if self == Self::Gather { SCALE_BLOCK } else { CHUNK })
    }

    pub fn in_words(self) -> &'static str {
        match self {
            Self::Gather => "gathered",
            Self::Quantize(_) => "quantized",
            Self::Activate => "activated",
        }
    }
}

/// Where the rows of `a` come from. The product's own `a` then gives only their format, and for
/// [`Feed::Gather`] the tokens' scales, which must be contiguous along K.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenFeed {
    pub feed: Feed,
    pub values: Matrices,
    /// For [`Feed::Gather`], the address of a `u32` for each row: its token.
    pub table: u64,
    /// For [`Feed::Quantize`] with labels, how many rows in turn take each token.
    pub rows_per_token: usize,
    /// For [`Feed::Activate`].
    pub gating: Gating,
}

impl TokenFeed {
    /// One token for each row.
    pub fn new(feed: Feed, values: Matrices) -> Self {
        Self { feed, values, table: 0, rows_per_token: 1, gating: Gating::default() }
    }
}
