//! Kinds of product by name, for the command, the sweep and the tuning file.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Format, Result};

/// What one operand holds, as `[rows, K]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// BF16 or FP16.
    Plain(DType),
    /// Values with scales.
    Scaled(Format),
}

/// The inputs of a product, and what becomes of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductKind {
    /// Activations and weights.
    pub inputs: [Input; 2],
    /// Whether the result is added to FP32, as a weight's gradient is.
    pub accumulates: bool,
}

const BF16: Input = Input::Plain(DType::BF16);
const TOKEN: Input = Input::Scaled(Format::FP8_TOKEN);
const ACCUMULATES: char = '+';

impl ProductKind {
    /// Block FP8.
    pub const FP8: Self = Self::of(TOKEN, Input::Scaled(Format::FP8_BLOCK));
    /// Its weight gradient.
    pub const WGRAD: Self = Self { accumulates: true, ..Self::of(TOKEN, TOKEN) };
    /// BF16 by BF16.
    pub const BF16: Self = Self::of(BF16, BF16);

    /// The kinds that have a short name.
    pub const NAMED: &[(&str, Self)] = &[
        ("fp8", Self::FP8),
        ("wgrad", Self::WGRAD),
        ("bf16", Self::BF16),
        ("fp16", Self::of(Input::Plain(DType::F16), Input::Plain(DType::F16))),
        ("mxfp8", Self::of(Input::Scaled(Format::MXFP8), Input::Scaled(Format::MXFP8))),
        ("mxfp4", Self::of(BF16, Input::Scaled(Format::MXFP4))),
        ("nvfp4", Self::of(BF16, Input::Scaled(Format::NVFP4))),
        ("fp8_fp4", Self::of(TOKEN, Input::Scaled(Format::MXFP4))),
        ("int4", Self::of(BF16, Input::Scaled(Format::INT4))),
    ];

    const fn of(a: Input, b: Input) -> Self {
        Self { inputs: [a, b], accumulates: false }
    }

    /// The type of the result.
    pub fn output(self) -> DType {
        match self.inputs[0] {
            _ if self.accumulates => DType::F32,
            Input::Plain(dtype) => dtype,
            Input::Scaled(_) => DType::BF16,
        }
    }
}

/// A short name, or else both inputs as in `token:mxfp8`, with a `+` if it accumulates.
impl fmt::Display for ProductKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = Self::NAMED.iter().find(|named| named.1 == *self) {
            return formatter.pad(name);
        }
        let [a, b] = self.inputs.map(|input| match input {
            Input::Plain(dtype) => dtype.to_string(),
            Input::Scaled(format) => format.to_string(),
        });
        let sign = String::from_iter(self.accumulates.then_some(ACCUMULATES));
        formatter.pad(&format!("{a}:{b}{sign}"))
    }
}

impl FromStr for ProductKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(&(_, kind)) = Self::NAMED.iter().find(|named| named.0 == text) {
            return Ok(kind);
        }
        let input = |text: &str| match [DType::BF16, DType::F16]
            .into_iter()
            .find(|dtype| dtype.name() == text)
        {
            Some(dtype) => Ok(Input::Plain(dtype)),
            None => text.parse().map(Input::Scaled),
        };
        let inputs = text.strip_suffix(ACCUMULATES).unwrap_or(text);
        let Some((a, b)) = inputs.split_once(':') else {
            let names: Vec<_> = Self::NAMED.iter().map(|named| named.0).collect();
            let expected = format!("one of {}, or two formats such as row:row", names.join(", "));
            return Err(Error::invalid("op", expected, format!("{text:?}")));
        };
        Ok(Self { inputs: [input(a)?, input(b)?], accumulates: inputs != text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_read_back_from_their_names() {
        for name in [
            "fp8",
            "wgrad",
            "fp8_fp4",
            "row:row",
            "f16:nvfp4",
            "f16:int4_g32_f16_zp",
            "bf16:bf16+",
            "token:e4m3_e8m0_128x128",
        ] {
            assert_eq!(name.parse::<ProductKind>().unwrap().to_string(), name);
        }
        assert_eq!("token:token+".parse::<ProductKind>().unwrap(), ProductKind::WGRAD);
        for name in ["", "fp4", "fp8+", "token:", "f32:f32", "row:row:row"] {
            assert!(name.parse::<ProductKind>().is_err(), "{name}");
        }
    }
}
