//! The FP8 element type.

use std::fmt;

/// An FP8 number with four exponent bits and three fraction bits. It has no infinity.
///
/// ```
/// use ferrogemm::E4M3;
///
/// assert_eq!(E4M3::from_f32(17.0).to_f32(), 16.0);
/// assert_eq!(E4M3::from_f32(1e9), E4M3::MAX);
/// ```
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct E4M3(u8);

const SIGN: u8 = 0x80;
/// How many more fraction bits an `f32` has.
const DROPPED_BITS: u32 = 20;
/// The difference between the two exponent biases, in the position of E4M3's exponent.
const REBIAS: u32 = (127 - 7) << 3;
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;

impl E4M3 {
    /// The largest value, 448.
    pub const MAX: Self = Self(0x7e);
    /// Not a number.
    pub const NAN: Self = Self(0x7f);

    /// The value with this encoding.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The encoding: sign, exponent and fraction, from the highest bit down.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to nearest, ties to even. Anything past ±448, even infinity, saturates, and any NaN
    /// becomes [`E4M3::NAN`].
    #[inline]
    pub const fn from_f32(value: f32) -> Self {
        let magnitude = value.abs().min(448.0);
        let code = if magnitude < 8.0 * SUBNORMAL_STEP {
            // Neighbours of this number are one subnormal step apart, so the addition rounds.
            const ANCHOR: f32 = SUBNORMAL_STEP * (1 << 23) as f32;
            (magnitude + ANCHOR).to_bits() - ANCHOR.to_bits()
        } else {
            let bits = magnitude.to_bits();
            let half_to_even = (1 << (DROPPED_BITS - 1)) - 1 + ((bits >> DROPPED_BITS) & 1);
            ((bits + half_to_even) >> DROPPED_BITS) - REBIAS
        };
        let sign = (value.to_bits() >> 24) as u8 & SIGN;
        if value.is_nan() { Self::NAN } else { Self(sign | code as u8) }
    }

    /// The exact value.
    #[inline]
    pub const fn to_f32(self) -> f32 {
        static VALUES: [f32; 256] = {
            let mut values = [f32::NAN; 256];
            let mut code = 0;
            while code < E4M3::NAN.0 as usize {
                values[code] = match code {
                    0..8 => code as f32 * SUBNORMAL_STEP,
                    _ => f32::from_bits((code as u32 + REBIAS) << DROPPED_BITS),
                };
                values[code | SIGN as usize] = -values[code];
                code += 1;
            }
            values
        };
        VALUES[self.0 as usize]
    }
}

impl From<E4M3> for f32 {
    fn from(value: E4M3) -> Self {
        value.to_f32()
    }
}

/// Compares as floats do: the zeros are equal, and NaN equals nothing.
impl PartialEq for E4M3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl fmt::Debug for E4M3 {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_f32(), formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_their_defined_values() {
        for code in 0..0x7f_u8 {
            let (exponent, fraction) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
            let expected = match exponent {
                0 => fraction / 64.0,
                _ => (1.0 + fraction) * 2_f32.powi(exponent - 7),
            };
            for (code, expected) in [(code, expected), (code | SIGN, -expected)] {
                assert_eq!(E4M3(code).to_f32().to_bits(), expected.to_bits());
                assert_eq!(E4M3::from_f32(expected).0, code);
            }
        }
        assert!(E4M3(0x7f).to_f32().is_nan() && E4M3(0xff).to_f32().is_nan());
    }

    #[test]
    fn rounds_to_nearest_with_ties_to_even() {
        for low in 0..E4M3::MAX.0 {
            let tie = (E4M3(low).to_f32() + E4M3(low + 1).to_f32()) / 2.0;
            assert_eq!(E4M3::from_f32(tie.next_down()).0, low);
            assert_eq!(E4M3::from_f32(tie).0, low + low % 2);
            assert_eq!(E4M3::from_f32(tie.next_up()).0, low + 1);
        }
    }

    #[test]
    fn saturates_and_keeps_nan() {
        for large in [449.0, 464.0, 480.0, f32::MAX, f32::INFINITY] {
            assert_eq!([E4M3::from_f32(large).0, E4M3::from_f32(-large).0], [0x7e, 0xfe]);
        }
        assert_eq!([E4M3::from_f32(f32::NAN).0, E4M3::from_f32(-f32::NAN).0], [0x7f; 2]);
    }
}
