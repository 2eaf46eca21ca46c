//! Element types.

mod e4m3;
mod microscaling;

use std::fmt;

use half::{bf16, f16};

pub use e4m3::E4M3;
pub(crate) use microscaling::F32_FRACTION_BITS;
pub use microscaling::{E2M1x2, E5M2, E8M0};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// FP8 with four exponent bits, a maximum of 448 and no infinity.
    E4M3,
    /// FP8 with five exponent bits and a maximum of 57344.
    E5M2,
    /// The power-of-two scale of an MX block.
    E8M0,
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Raw bytes. A stated [`Format`](crate::Format) says what they hold. Without one, an operand's
    /// values are read as [`DType::E2M1x2`] and its scales as [`DType::E8M0`].
    U8,
    /// 32-bit signed integers.
    I32,
    /// 64-bit signed integers.
    I64,
    /// Two FP4 numbers in one byte, the first in the low half.
    E2M1x2,
    /// Two INT4 codes from 0 to 15 in one byte, the first in the low half. A code stands for itself
    /// less a zero point, which is 8 unless the [`Format`](crate::Format) has its own.
    I4x2,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::E4M3 | Self::E5M2 | Self::E8M0 | Self::U8 | Self::E2M1x2 | Self::I4x2 => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// How many numbers one element holds.
    pub const fn values_per_element(self) -> usize {
        if matches!(self, Self::E2M1x2 | Self::I4x2) { 2 } else { 1 }
    }

    /// The short name used in messages and in kernel source.
    pub const fn name(self) -> &'static str {
        match self {
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
            Self::E8M0 => "e8m0",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::E2M1x2 => "e2m1x2",
            Self::I4x2 => "i4x2",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold. Every bit pattern of these types is a value.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(E4M3 => E4M3, bf16 => BF16, f16 => F16, f32 => F32, u8 => U8, i32 => I32, i64 => I64);
elements!(E5M2 => E5M2, E8M0 => E8M0, E2M1x2 => E2M1x2);

// candle keeps indices and tokens as `u32`. From 2^31 on they read as negative, and so as out of range.
#[cfg(feature = "candle")]
elements!(float8::F8E4M3 => E4M3, u32 => I32);
