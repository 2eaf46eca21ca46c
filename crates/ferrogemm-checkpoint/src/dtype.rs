//! The element types of safetensors.

use ferrogemm::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype {
    pub name: &'static str,
    pub(crate) torch_name: &'static str,
    pub size: usize,
}

const fn dtype(name: &'static str, torch_name: &'static str, size: usize) -> Dtype {
    Dtype { name, torch_name, size }
}

impl Dtype {
    pub(crate) const BF16: Self = dtype("BF16", "bfloat16", 2);
    pub(crate) const E4M3: Self = dtype("F8_E4M3", "float8_e4m3fn", 1);
    pub(crate) const E5M2: Self = dtype("F8_E5M2", "float8_e5m2", 1);
    pub(crate) const E8M0: Self = dtype("F8_E8M0", "float8_e8m0fnu", 1);
    pub(crate) const F16: Self = dtype("F16", "float16", 2);
    pub(crate) const F32: Self = dtype("F32", "float32", 4);
    /// torch counts pairs along the last axis, where a header's shape counts values.
    pub const FP4_PAIR: Self = dtype("F4", "float4_e2m1fn_x2", 1);
    pub(crate) const I8: Self = dtype("I8", "int8", 1);
    pub(crate) const I32: Self = dtype("I32", "int32", 4);
    pub(crate) const I64: Self = dtype("I64", "int64", 8);
    pub(crate) const U8: Self = dtype("U8", "uint8", 1);

    const ALL: [Self; 18] = [
        Self::BF16,
        Self::E4M3,
        Self::E5M2,
        Self::E8M0,
        Self::F16,
        Self::F32,
        Self::FP4_PAIR,
        Self::I8,
        Self::I32,
        Self::I64,
        Self::U8,
        dtype("BOOL", "bool", 1),
        dtype("C64", "complex64", 8),
        dtype("F64", "float64", 8),
        dtype("I16", "int16", 2),
        dtype("U16", "uint16", 2),
        dtype("U32", "uint32", 4),
        dtype("U64", "uint64", 8),
    ];

    pub fn from_torch_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.torch_name == name)
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name == name)
    }

    pub(crate) fn is_wide_float(self) -> bool {
        matches!(self, Self::BF16 | Self::F16 | Self::F32)
    }

    /// Whether scales of this type are E8M0.
    pub(crate) fn is_exponent(self) -> bool {
        matches!(self, Self::E8M0 | Self::U8)
    }

    pub(crate) fn can_scale(self) -> bool {
        self.is_wide_float() || self.is_exponent()
    }

    /// The numbers in `bytes`, for a type that can scale. Single bytes are powers of two.
    pub(crate) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        fn each<const SIZE: usize>(bytes: &[u8], number: impl Fn([u8; SIZE]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&element| number(element)).collect()
        }
        match self {
            Self::BF16 => each(bytes, |element| bf16::from_le_bytes(element).to_f32()),
            Self::F16 => each(bytes, |element| f16::from_le_bytes(element).to_f32()),
            Self::F32 => each(bytes, f32::from_le_bytes),
            _ => each(bytes, |[exponent]| match exponent {
                0 => f32::MIN_POSITIVE / 2.0,
                u8::MAX => f32::NAN,
                _ => f32::from_bits(u32::from(exponent) << 23),
            }),
        }
    }
}
