//! Floating-point formats, and rounding into them from `f64`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    F32,
    Tf32,
    Bf16,
    F16,
    E4m3,
}

impl Format {
    /// The storage that one value takes.
    pub fn bits(self) -> u32 {
        match self {
            Self::F32 | Self::Tf32 => 32,
            Self::Bf16 | Self::F16 => 16,
            Self::E4m3 => 8,
        }
    }

    /// Mantissa bits, the exponent of the smallest normal value, and the largest finite code.
    fn shape(self) -> (u32, i32, u64) {
        match self {
            Self::F32 => (23, -126, 0x7f7f_ffff),
            Self::Tf32 => (10, -126, 0x7f7f_ffff >> 13),
            Self::Bf16 => (7, -126, 0x7f7f),
            Self::F16 => (10, -14, 0x7bff),
            Self::E4m3 => (3, -6, 0x7e),
        }
    }

    fn sign_bit(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The value in the low bits of `code`.
    #[inline]
    pub fn decode(self, code: u64) -> f64 {
        match self {
            Self::F32 => f32::from_bits(code as u32).into(),
            Self::Tf32 => f32::from_bits(code as u32 & !0x1fff).into(),
            Self::Bf16 => f32::from_bits((code as u32) << 16).into(),
            Self::F16 | Self::E4m3 => self.decode_narrow(code),
        }
    }

    fn decode_narrow(self, code: u64) -> f64 {
        let (mantissa, min_exponent, largest) = self.shape();
        let unsigned = code & (self.sign_bit() - 1);
        let magnitude = if unsigned <= largest {
            let binade = (unsigned >> mantissa).saturating_sub(1);
            let steps = unsigned - (binade << mantissa);
            steps as f64 * power_of_two(min_exponent + binade as i32 - mantissa as i32)
        } else if unsigned == largest + 1 && self != Self::E4m3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code & self.sign_bit() == 0 { magnitude } else { -magnitude }
    }

    /// Rounds `value`. With `finite`, what overflows becomes the largest finite value.
    pub fn encode(self, value: f64, rounding: Rounding, finite: bool) -> u64 {
        if value.is_nan() {
            return self.sign_bit() - 1;
        }
        if self == Self::F32 && rounding == Rounding::NearestEven && !finite {
            return (value as f32).to_bits().into();
        }
        let (mantissa, min_exponent, largest) = self.shape();
        let negative = value.is_sign_negative();
        let code = if value.is_infinite() {
            largest + u64::from(!finite)
        } else {
            let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(min_exponent);
            let steps = rounding.to_integer(value * power_of_two(mantissa as i32 - exponent));
            let shrinks = rounding == Rounding::TowardZero
                || rounding == if negative { Rounding::Up } else { Rounding::Down };
            let code = (((exponent - min_exponent) as u64) << mantissa) + steps.abs() as u64;
            code.min(largest + u64::from(!finite && !shrinks))
        };
        let code = if self == Self::Tf32 { code << 13 } else { code };
        if negative { code | self.sign_bit() } else { code }
    }

    /// Replaces a subnormal value with a zero of the same sign.
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < power_of_two(self.shape().1) { 0f64.copysign(value) } else { value }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// `a + b` with an odd last bit when inexact, so that rounding it again is rounding once.
pub fn sticky_sum(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let from_b = sum - a;
    let lost = (a - (sum - from_b)) + (b - from_b);
    if !sum.is_finite() || lost == 0.0 || sum.to_bits() & 1 == 1 {
        sum
    } else if lost > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}
