//! The instruction descriptor of `tcgen05.mma`.

use crate::DType;

/// Rows of an accumulator in one block's tensor memory.
pub(crate) const TMEM_LANES: u32 = 128;
pub(crate) const TMEM_COLUMNS: u32 = 512;

/// The size of an allocation that holds this many columns.
pub(crate) fn allocated_columns(used: u32) -> u32 {
    used.next_power_of_two().max(32)
}

/// A product with FP32 accumulators. Pairs are for A and B.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tcgen05Mma {
    pub rows: u32,
    pub elements: [DType; 2],
    pub is_k_major: [bool; 2],
    /// Whether E8M0 scales multiply the operands.
    pub is_microscaled: bool,
    /// Whether both operands are FP4 with no padding.
    pub is_packed: bool,
}

impl Tcgen05Mma {
    /// All fields but the columns and the places of the scales, which the kernel adds.
    pub fn descriptor(&self) -> u32 {
        const F32_SUMS: u32 = 1 << 4;
        const E8M0_SCALES: u32 = 1 << 23;
        let [a, b] = self.elements.map(|element| match element {
            DType::E2M1x2 if !self.is_packed => 5,
            DType::E2M1x2 | DType::BF16 | DType::E5M2 => 1,
            _ => 0,
        });
        let [a_is_transposed, b_is_transposed] = self.is_k_major.map(|k_major| u32::from(!k_major));
        let kind = if self.is_microscaled { E8M0_SCALES } else { F32_SUMS };
        kind | a << 7
            | b << 10
            | a_is_transposed << 15
            | b_is_transposed << 16
            | self.rows >> 4 << 24
    }
}
