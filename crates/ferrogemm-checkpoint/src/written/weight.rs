//! What a layout has to know about a weight.

use ferrogemm::{DType, Format};

use crate::error::quoted;

/// A quantized matrix, `[N, K]`, or a stack of them.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub format: Format,
    /// In numbers, however they are packed.
    pub shape: Vec<usize>,
}

impl Weight {
    /// Small matrices fit several kinds of block, which then mean the same.
    pub(super) fn in_usual_blocks(self) -> Result<Self, String> {
        let ranks = if self.name.ends_with(".weight") { 2..=3 } else { 3..=3 };
        if !ranks.contains(&self.shape.len()) || self.shape.contains(&0) {
            return Err(self.problem(&format!("the shape {:?} under this name", self.shape)));
        }
        let (format, [rows, cols]) = (self.format, self.matrix());
        let usual: &[Format] = match (format.element(), format.scale()) {
            (DType::E4M3, DType::E8M0) => &[Format::MXFP8, Format::FP8_BLOCK, Format::FP8_TOKEN],
            (DType::E4M3, _) => {
                &[Format::FP8_BLOCK, Format::FP8_ROW, Format::FP8_TOKEN, Format::MXFP8]
            }
            (DType::E2M1x2, DType::E8M0) => &[Format::MXFP4],
            (DType::E2M1x2, DType::E4M3) => &[Format::NVFP4],
            (DType::I4x2, _) if format.block()[0] == 1 => &[format],
            _ => &[],
        };
        let sizes = |format: Format| {
            [Format::value_shape, Format::scale_shape].map(|size| size(format, rows, cols))
        };
        match usual.iter().find(|&&usual| sizes(usual) == sizes(format)) {
            Some(_) if self.is_int4() => Ok(self),
            Some(usual) => Format::new(format.element(), format.scale(), usual.block())
                .map(|format| Self { format, ..self })
                .map_err(|error| error.to_string()),
            None => Err(self.problem(&format.to_string())),
        }
    }

    pub(super) fn problem(&self, what: &str) -> String {
        format!("{}: no checkpoint layout holds {what}", quoted(&self.name))
    }

    pub(crate) fn matrix(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("a weight has two or three axes")
    }

    pub(crate) fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    pub(crate) fn is_linear(&self) -> bool {
        self.shape.len() == 2
    }

    pub(crate) fn is_expert(&self) -> bool {
        !self.is_linear() || experts_of(&self.name).is_some()
    }

    pub(super) fn is_mxfp4_expert(&self) -> bool {
        self.format == Format::MXFP4 && self.is_expert()
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.format.element() == DType::E4M3
    }

    pub(super) fn is_int4(&self) -> bool {
        self.format.element() == DType::I4x2
    }

    pub(super) fn has_e8m0(&self) -> bool {
        self.format.scale() == DType::E8M0
    }
}

/// The module that holds all the experts of a layer, if this is the name of something inside it.
pub(crate) fn experts_of(name: &str) -> Option<&str> {
    name.find(".experts.").map(|start| &name[..start + ".experts".len()])
}
