//! The element and scale types of the microscaling formats, beside [`E4M3`](crate::E4M3).

use std::fmt;

use half::f16;

/// An FP8 number with five exponent bits and two fraction bits: the upper half of an FP16.
///
/// ```
/// use ferrogemm::E5M2;
///
/// assert_eq!(E5M2::from_f32(9.0).to_f32(), 8.0);
/// assert_eq!(E5M2::from_f32(1e9).to_f32(), 57344.0);
/// ```
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct E5M2(u8);

/// The scale of an MX block: `2^(bits - 127)`, or NaN if all bits are set. It has no zero.
///
/// ```
/// assert_eq!(ferrogemm::E8M0::from_bits(125).to_f32(), 0.25);
/// ```
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct E8M0(u8);

/// Two FP4 numbers, each with two exponent bits and one fraction bit. The first is in the low half.
///
/// ```
/// use ferrogemm::E2M1x2;
///
/// assert_eq!(E2M1x2::from_f32([1.4, -100.0]).to_f32(), [1.5, -6.0]);
/// ```
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct E2M1x2(u8);

pub(crate) const F32_FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

impl E5M2 {
    /// Rounds to nearest, ties to even. Anything past ±57344, even infinity, saturates.
    #[inline]
    pub const fn from_f32(value: f32) -> Self {
        const DROPPED_BITS: u32 = F32_FRACTION_BITS - 2;
        const SMALLEST_NORMAL: u32 = (127 - 14) << F32_FRACTION_BITS;
        if value.is_nan() {
            return Self(0x7f);
        }
        let magnitude = value.abs().min(57344.0);
        let binade = magnitude.to_bits() & f32::INFINITY.to_bits();
        let binade = if binade < SMALLEST_NORMAL { SMALLEST_NORMAL } else { binade };
        // Neighbours of the anchor are one step of the binade apart, so the addition rounds.
        let anchor = binade + (DROPPED_BITS << F32_FRACTION_BITS);
        let steps = (magnitude + f32::from_bits(anchor)).to_bits() - anchor;
        let code = ((binade - SMALLEST_NORMAL) >> DROPPED_BITS) + steps;
        Self((value.to_bits() >> 24) as u8 & 0x80 | code as u8)
    }

    /// The exact value.
    #[inline]
    pub const fn to_f32(self) -> f32 {
        f16::from_bits((self.0 as u16) << 8).to_f32_const()
    }
}

impl E8M0 {
    /// The exact value.
    #[inline]
    pub const fn to_f32(self) -> f32 {
        match self.0 {
            0 => f32::MIN_POSITIVE / 2.0,
            u8::MAX => f32::NAN,
            exponent => f32::from_bits((exponent as u32) << F32_FRACTION_BITS),
        }
    }
}

impl E2M1x2 {
    pub(crate) const LARGEST: f32 = E2M1_VALUES[7];

    /// Rounds to nearest, ties to even. FP4 has neither infinity nor NaN, so both become ±6.
    #[inline]
    pub fn from_f32([first, second]: [f32; 2]) -> Self {
        Self(encode_e2m1(first) | encode_e2m1(second) << 4)
    }

    /// The exact values.
    #[inline]
    pub const fn to_f32(self) -> [f32; 2] {
        [E2M1_VALUES[self.0 as usize % 16], E2M1_VALUES[self.0 as usize / 16]]
    }
}

macro_rules! one_byte_floats {
    ($($float:ident => $value:ty),*) => {$(
        impl $float {
            /// The value with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The encoding.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl From<$float> for $value {
            fn from(value: $float) -> Self {
                value.to_f32()
            }
        }

        /// Compares as floats do: NaN equals nothing.
        impl PartialEq for $float {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $float {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), formatter)
            }
        }
    )*};
}

one_byte_floats!(E5M2 => f32, E8M0 => f32, E2M1x2 => [f32; 2]);

/// The value of each FP4 code.
const E2M1_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// The nearest FP4 code, ties to even, saturating.
#[inline]
fn encode_e2m1(value: f32) -> u8 {
    // The code is a concave function of the magnitude, so it is the least of its three lines.
    // From 2^23 on, floats are whole numbers, and each sum rounds.
    const ANCHOR: f32 = (1 << F32_FRACTION_BITS) as f32;
    let magnitude = value.abs();
    let code = (magnitude * 2.0 + ANCHOR)
        .min(magnitude + (ANCHOR + 2.0))
        .min(magnitude * 0.5 + (ANCHOR + 4.0))
        .min(ANCHOR + 7.0);
    (value.to_bits() >> 28) as u8 & 8 | code.to_bits() as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_rounding(values: &[f32], sign: u8, encode: impl Fn(f32) -> u8) {
        for (low, pair) in (0..).zip(values.windows(2)) {
            let tie = pair[0] + (pair[1] - pair[0]) / 2.0;
            let found = [pair[0], tie.next_down(), tie, tie.next_up(), -tie].map(&encode);
            assert_eq!(found, [low, low, low + low % 2, low + 1, (low + low % 2) | sign]);
        }
        let largest = values.len() as u8 - 1;
        assert_eq!([f32::MAX, f32::NEG_INFINITY].map(encode), [largest, largest | sign]);
    }

    #[test]
    fn conversions_round_to_even_and_saturate() {
        check_rounding(&E2M1_VALUES[..8], 8, encode_e2m1);
        let values: Vec<_> = (0..0x7c).map(|code| E5M2(code).to_f32()).collect();
        check_rounding(&values, 0x80, |value| E5M2::from_f32(value).0);
        assert!(E5M2::from_f32(f32::NAN).to_f32().is_nan());
    }
}
