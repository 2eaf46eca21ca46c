//! Repeatable random numbers.

/// Roughly Gaussian with unit variance. Zeros would draw less power and so run faster.
pub fn noise(index: usize) -> f32 {
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((mixed ^ (mixed >> 32)).to_le_bytes().iter().map(|&byte| f32::from(byte)).sum::<f32>()
        - 1020.0)
        / 209.0
}
