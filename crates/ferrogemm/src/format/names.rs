//! The names of formats, which Python, the command and the tuning file share.

use std::fmt;
use std::str::FromStr;

use super::Format;
use crate::{DType, Error, Result};

const TYPES: [DType; 8] = {
    use DType::*;
    [E4M3, E5M2, E2M1x2, I4x2, E8M0, F32, BF16, F16]
};
const INT4: &str = "int4";
const ZERO_POINTS: &str = "_zp";
const WHOLE_SIDE: &str = "all";
const TRANSPOSED: &str = ".T";

impl Format {
    /// The formats that have a short name. [`Quantize`](crate::Quantize) makes these, and all INT4.
    #[doc(hidden)]
    pub const NAMED: &[(&str, Self)] = &[
        ("token", Self::FP8_TOKEN),
        ("channel", Self::FP8_CHANNEL),
        ("block", Self::FP8_BLOCK),
        ("row", Self::FP8_ROW),
        ("mxfp8", Self::MXFP8),
        ("mxfp8_e5m2", Self::MXFP8_E5M2),
        ("mxfp4", Self::MXFP4),
        ("nvfp4", Self::NVFP4),
        (INT4, Self::INT4),
    ];

    pub(crate) fn is_named(self) -> bool {
        self.short_name().is_some() || (self.element == DType::I4x2 && !self.packs_rows)
    }

    fn short_name(self) -> Option<&'static str> {
        Self::NAMED.iter().find(|named| named.1 == self).map(|named| named.0)
    }
}

/// A short name such as `mxfp4`, or else the parts, as in `e4m3_e8m0_1x128` and `e4m3_f32_allxall`.
/// INT4 lists how it differs from [`Format::INT4`], as in `int4_g32_f16_zp`. A transposed format
/// may end in `.T`.
impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.short_name() {
            return formatter.write_str(name);
        }
        if self.packs_rows || (!self.t().packs_rows && self.t().short_name().is_some()) {
            return write!(formatter, "{}{TRANSPOSED}", self.t());
        }
        if self.element == DType::I4x2 {
            formatter.write_str(INT4)?;
            if self.block != Self::INT4.block {
                write!(formatter, "_g{}", self.block[1])?;
            }
            if self.scale != Self::INT4.scale {
                write!(formatter, "_{}", self.scale)?;
            }
            return formatter.write_str(if self.has_zero_points { ZERO_POINTS } else { "" });
        }
        let [rows, cols] = self
            .block
            .map(|side| if side == Self::WHOLE { WHOLE_SIDE.into() } else { side.to_string() });
        write!(formatter, "{}_{}_{rows}x{cols}", self.element, self.scale)
    }
}

/// Reads what [`Display`](fmt::Display) writes.
impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = text.strip_suffix(TRANSPOSED).unwrap_or(text);
        let format = match Self::NAMED.iter().find(|named| named.0 == plain) {
            Some(named) => named.1,
            None => {
                let symmetric = plain.strip_suffix(ZERO_POINTS).unwrap_or(plain);
                let (element, scale, block) = int4_parts(symmetric)
                    .or_else(|| parts(symmetric))
                    .ok_or_else(|| unknown(text))?;
                let format = Self::new(element, scale, block)?;
                if symmetric == plain { format } else { format.with_zero_points()? }
            }
        };
        Ok(if plain == text { format } else { format.t() })
    }
}

fn dtype(name: &str) -> Option<DType> {
    TYPES.into_iter().find(|dtype| dtype.name() == name)
}

/// Of `int4[_gGROUP][_SCALE]`.
fn int4_parts(text: &str) -> Option<(DType, DType, [usize; 2])> {
    let Format { element, scale, block: [rows, group], .. } = Format::INT4;
    let mut words = text.split('_').peekable();
    words.next_if_eq(&INT4)?;
    let group = words
        .next_if(|word| word.starts_with('g'))
        .map_or(Some(group), |word| word[1..].parse().ok())?;
    let scale = words.next().map_or(Some(scale), dtype)?;
    words.next().is_none().then_some((element, scale, [rows, group]))
}

fn parts(text: &str) -> Option<(DType, DType, [usize; 2])> {
    let side =
        |text: &str| if text == WHOLE_SIDE { Some(Format::WHOLE) } else { text.parse().ok() };
    let (element, rest) = text.split_once('_')?;
    let (scale, block) = rest.split_once('_')?;
    let (rows, cols) = block.split_once('x')?;
    Some((dtype(element)?, dtype(scale)?, [side(rows)?, side(cols)?]))
}

fn unknown(text: &str) -> Error {
    let names: Vec<_> = Format::NAMED.iter().map(|named| named.0).collect();
    let expected = format!(
        "one of {}, a variant such as int4_g32_f16_zp, or parts such as e4m3_e8m0_1x128",
        names.join(", ")
    );
    Error::invalid("format", expected, format!("{text:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_is_read_back_from_its_name() {
        let (sides, mut count) = ([1, 16, 32, 64, 128, Format::WHOLE], 0);
        for (element, scale) in TYPES.into_iter().flat_map(|first| TYPES.map(|next| (first, next)))
        {
            for block in sides.into_iter().flat_map(|rows| sides.map(|cols| [rows, cols])) {
                let Ok(format) = Format::new(element, scale, block) else { continue };
                let asymmetric = format.with_zero_points().unwrap_or(format);
                for format in [format, format.t(), asymmetric, asymmetric.t()] {
                    assert_eq!(format.to_string().parse::<Format>().unwrap(), format);
                }
                count += 1;
            }
        }
        assert_eq!(count, 4 * 16 + 2 * 12 + 4 + 2 * 3);
        assert_eq!("int4_g128_bf16".parse::<Format>().unwrap(), Format::INT4);
    }

    #[test]
    fn tells_mistakes_from_formats_without_kernels() {
        let of_int4 = ["int4_", "int4_g", "int42", "int4_f16_g32", "int4_zp_zp"];
        let others = ["", ".T", "fp4", "mxfp4.T.T", "e4m3_f32", "e4m3_f32_1x", "e4m3_f32_-1x32"];
        for text in of_int4.into_iter().chain(others) {
            let error = text.parse::<Format>().unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { argument: "format", .. }), "{text}");
        }
        let of_int4 = ["int4_g16", "int4_f32", "i4x2_bf16_32x32", "e4m3_f32_1x128_zp"];
        let others = ["e4m3_f32_1x64", "e4m3_f32_0x0", "f32_f32_1x128", "e4m3_e4m3_1x16"];
        for text in of_int4.into_iter().chain(others) {
            assert!(matches!(text.parse::<Format>(), Err(Error::Unsupported(_))), "{text}");
        }
    }
}
