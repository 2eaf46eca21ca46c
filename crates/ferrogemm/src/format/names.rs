//! The names of formats, which Python, the command and the tuning file share.

use std::fmt;
use std::str::FromStr;

use super::Format;
use crate::{DType, Error, Result};

const TYPES: [DType; 5] = [DType::E4M3, DType::E5M2, DType::E2M1x2, DType::E8M0, DType::F32];
const WHOLE_SIDE: &str = "all";
const TRANSPOSED: &str = ".T";

impl Format {
    /// The formats that have a short name. [`Quantize`](crate::Quantize) makes exactly these.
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
    ];

    pub(crate) fn is_named(self) -> bool {
        self.short_name().is_some()
    }

    fn short_name(self) -> Option<&'static str> {
        Self::NAMED.iter().find(|named| named.1 == self).map(|named| named.0)
    }
}

/// A short name such as `mxfp4`, or else the parts, as in `e4m3_e8m0_1x128` and `e4m3_f32_allxall`.
/// A transposed format may end in `.T`.
impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.short_name() {
            return formatter.write_str(name);
        }
        if self.packs_rows || (!self.t().packs_rows && self.t().short_name().is_some()) {
            return write!(formatter, "{}{TRANSPOSED}", self.t());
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
                let (element, scale, block) = parts(plain).ok_or_else(|| unknown(text))?;
                Self::new(element, scale, block)?
            }
        };
        Ok(if plain == text { format } else { format.t() })
    }
}

fn parts(text: &str) -> Option<(DType, DType, [usize; 2])> {
    let dtype = |name: &str| TYPES.into_iter().find(|dtype| dtype.name() == name);
    let side =
        |text: &str| if text == WHOLE_SIDE { Some(Format::WHOLE) } else { text.parse().ok() };
    let (element, rest) = text.split_once('_')?;
    let (scale, block) = rest.split_once('_')?;
    let (rows, cols) = block.split_once('x')?;
    Some((dtype(element)?, dtype(scale)?, [side(rows)?, side(cols)?]))
}

fn unknown(text: &str) -> Error {
    let names: Vec<_> = Format::NAMED.iter().map(|named| named.0).collect();
    let expected = format!("one of {}, or parts such as e4m3_e8m0_1x128", names.join(", "));
    Error::invalid("format", expected, format!("{text:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_is_read_back_from_its_name() {
        let (sides, mut count) = ([1, 16, 32, 128, Format::WHOLE], 0);
        for (element, scale) in TYPES.into_iter().flat_map(|first| TYPES.map(|next| (first, next)))
        {
            for block in sides.into_iter().flat_map(|rows| sides.map(|cols| [rows, cols])) {
                let Ok(format) = Format::new(element, scale, block) else { continue };
                for format in [format, format.t()] {
                    assert_eq!(format.to_string().parse::<Format>().unwrap(), format);
                }
                count += 1;
            }
        }
        assert_eq!(count, 4 * 16 + 2 * 12 + 4);
    }

    #[test]
    fn tells_mistakes_from_formats_without_kernels() {
        for text in ["", ".T", "fp4", "mxfp4.T.T", "e4m3_f32", "e4m3_f32_1x", "e4m3_f32_-1x32"] {
            let error = text.parse::<Format>().unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { argument: "format", .. }), "{text}");
        }
        for text in ["e4m3_f32_1x64", "e4m3_f32_0x0", "f32_f32_1x128", "e4m3_e4m3_1x16"] {
            assert!(matches!(text.parse::<Format>(), Err(Error::Unsupported(_))), "{text}");
        }
    }
}
