//! The type modifiers of instructions.

use crate::number::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// `.bN` and `.uN`, by width.
    Unsigned(u32),
    Signed(u32),
    /// A format, and how many values are packed together.
    Float(Format, u32),
}

impl Type {
    pub const U16: Self = Self::Unsigned(16);
    pub const U32: Self = Self::Unsigned(32);
    pub const U64: Self = Self::Unsigned(64);
    pub const S32: Self = Self::Signed(32);
    pub const F32: Self = Self::Float(Format::F32, 1);

    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "b8" | "u8" => Self::Unsigned(8),
            "b16" | "u16" => Self::U16,
            "b32" | "u32" => Self::U32,
            "b64" | "u64" => Self::U64,
            "s8" => Self::Signed(8),
            "s16" => Self::Signed(16),
            "s32" => Self::S32,
            "s64" => Self::Signed(64),
            "f32" => Self::F32,
            "tf32" => Self::Float(Format::Tf32, 1),
            "f16" => Self::Float(Format::F16, 1),
            "f16x2" => Self::Float(Format::F16, 2),
            "bf16" => Self::Float(Format::Bf16, 1),
            "bf16x2" => Self::Float(Format::Bf16, 2),
            "e4m3" => Self::Float(Format::E4m3, 1),
            "e4m3x2" => Self::Float(Format::E4m3, 2),
            _ => return None,
        })
    }

    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format, count) => format.bits() * count,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float(..))
    }

    /// Truncates `value` to this type, then extends it to 64 bits by its sign or with zeros.
    #[inline]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        if self.is_signed() {
            ((value << spare) as i64 >> spare) as u64
        } else {
            value << spare >> spare
        }
    }

    /// The integer that an extended value stands for.
    #[inline]
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (value as i64).into() } else { value.into() }
    }

    /// The smallest and largest integers of this type.
    pub fn range(self) -> (i128, i128) {
        let count = 1 << self.bits();
        if self.is_signed() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }
}
