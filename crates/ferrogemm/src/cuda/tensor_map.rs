//! Descriptions of tensors for TMA.

use std::hash::{Hash, Hasher};

use crate::DType;
use crate::jit::KernelField;

/// Blackwell's maps have a flag that the tensor spans this much, which lets TMA touch memory
/// beyond its bounds. Drivers up to CUDA 13.3 at least also set it for smaller tensors with gaps,
/// and stray illegal accesses follow. The release notes of driver 595.71.05 say to clear it.
const LARGE_TENSOR_BYTES: u64 = 128 << 10;
const LARGE_TENSOR_BIT: usize = 85;

/// An encoded `CUtensorMap`.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(128))]
pub struct TensorMap(pub [u8; 128]);

impl Default for TensorMap {
    fn default() -> Self {
        Self([0; 128])
    }
}

impl TensorMap {
    pub(super) fn marks_size(capability: (u32, u32)) -> bool {
        (10..=12).contains(&capability.0)
    }

    /// The map of a tensor that is small, or that a kernel may retarget at a small one.
    pub(crate) fn for_small_tensor(mut self, capability: (u32, u32)) -> Self {
        // The bit is reserved on Hopper, and later cards may give it another meaning.
        if Self::marks_size(capability) {
            self.0[LARGE_TENSOR_BIT / 8] &= !(1 << (LARGE_TENSOR_BIT % 8));
        }
        self
    }
}

impl KernelField for TensorMap {
    const CPP_NAME: &'static str = "TensorMap";

    fn write(&self, bytes: &mut [u8]) {
        bytes[..self.0.len()].copy_from_slice(&self.0);
    }
}

/// How the 16-byte pieces of a box's rows are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    /// Not at all.
    None,
    /// Within rows of 32 bytes.
    Bytes32,
    /// Within rows of 64 bytes.
    Bytes64,
    /// Within rows of 128 bytes.
    Bytes128,
    /// As `Bytes128`, once a gap of 8 bytes follows every 16 FP4 values. Sizes count those values.
    PaddedFp4,
}

impl Swizzle {
    /// The mode for box rows of this many bytes.
    pub fn for_row_bytes(bytes: u32) -> Self {
        match bytes {
            32 => Self::Bytes32,
            64 => Self::Bytes64,
            128 => Self::Bytes128,
            _ => Self::None,
        }
    }
}

/// A tiled tensor map with unit element strides, no interleave and zero fill. Axes run
/// innermost first, and only the first `rank` entries count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMapSpec {
    /// The first element.
    pub address: u64,
    /// The element type, which reductions add in.
    pub dtype: DType,
    /// The number of axes.
    pub rank: usize,
    /// Elements along each axis.
    pub sizes: [u64; 5],
    /// Byte steps of the axes after the first, which is contiguous.
    pub strides: [u64; 4],
    /// Elements of one copy along each axis.
    pub box_sizes: [u32; 5],
    /// The layout of a box in shared memory.
    pub swizzle: Swizzle,
    /// The granularity of fills from memory into L2: 0, 64, 128 or 256 bytes.
    pub l2_fill_bytes: u32,
}

/// By the few fields that tell most maps apart, since each call looks several up.
impl Hash for TensorMapSpec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.address, self.sizes[0], self.sizes[1], self.box_sizes[1]).hash(state);
    }
}

impl TensorMapSpec {
    /// Whether its map must go through [`TensorMap::for_small_tensor`].
    pub(super) fn is_small(&self) -> bool {
        let values = if self.swizzle == Swizzle::PaddedFp4 { 2 } else { 1 };
        let row = (self.sizes[0] / values).saturating_mul(self.dtype.size() as u64);
        let outer = self.sizes[1..self.rank].iter().zip(self.strides);
        let steps = outer.map(|(size, stride)| size.saturating_sub(1).saturating_mul(stride));
        steps.fold(row, u64::saturating_add) < LARGE_TENSOR_BYTES
    }
}
