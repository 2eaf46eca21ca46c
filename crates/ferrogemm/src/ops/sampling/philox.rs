//! Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").

/// Two uniform fractions of 2^64. The seed is the key, and the other two make the counter.
pub(super) fn random_fractions(seed: u64, counter: u64, attempt: u32) -> [u64; 2] {
    let mut keys = [seed as u32, (seed >> 32) as u32];
    let (mut low, mut high) = (counter, u64::from(attempt));
    let mixed =
        |product: u64, half: u64, key: u32| product.rotate_left(32) ^ (half >> 32) ^ u64::from(key);
    for _ in 0..10 {
        let of_low = u64::from(low as u32) * 0xd251_1f53;
        let of_high = u64::from(high as u32) * 0xcd9e_8d57;
        (low, high) = (mixed(of_high, low, keys[0]), mixed(of_low, high, keys[1]));
        keys = [keys[0].wrapping_add(0x9e37_79b9), keys[1].wrapping_add(0xbb67_ae85)];
    }
    [low, high]
}

pub(super) fn fraction_of(whole: u64, fraction: u64) -> u64 {
    ((u128::from(whole) * u128::from(fraction)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_give_the_published_answer() {
        assert_eq!(random_fractions(0, 0, 0), [0xe169_c58d_6627_e8d5, 0x9b00_dbd8_bc57_ac4c]);
    }
}
