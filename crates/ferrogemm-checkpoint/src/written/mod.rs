//! The layouts that we write: the tensors that hold each quantized weight, and their config.

mod config;
mod targets;
mod weight;

use std::collections::BTreeMap;

use ferrogemm::{DType, Format};
pub use weight::Weight;
pub(crate) use weight::experts_of;

use crate::dtype::Dtype;
use crate::layout::int4::{self, PER_WORD};
use crate::scales;

/// What one of a weight's tensors holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The bytes that a product takes.
    Values,
    /// The weight's own, perhaps widened to FP32, or [repeated](Layout::repeats) along K.
    Scales,
    /// For the same blocks. Each word has those of eight rows, with the first in its lowest bits.
    ZeroPoints,
    /// The reciprocal of NVFP4's tensor scale.
    GlobalScale,
    /// N and K.
    Shape,
}

/// One tensor of a file.
#[derive(Clone, Debug)]
pub struct Slot {
    pub part: Part,
    pub name: String,
    pub(crate) dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Slot {
    /// The type of its elements, as torch calls it.
    pub fn dtype(&self) -> &'static str {
        self.dtype.torch_name
    }
}

/// The `quant_method` of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// DeepSeek's, which since V4 may have experts in MXFP4.
    Fp8,
    /// The same names, for MXFP8.
    Mxfp8,
    /// gpt-oss's, which holds only stacks of experts.
    Mxfp4,
    CompressedTensors,
}

/// How some weights are stored together.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) method: Method,
    /// In their stored formats, by name.
    weights: BTreeMap<String, Weight>,
}

impl Layout {
    /// The most widely read layout that holds the numbers of all `weights`, or why there is none.
    pub fn new(weights: Vec<Weight>) -> Result<Self, String> {
        let weights = weights.into_iter().map(Weight::in_usual_blocks);
        let weights = weights.collect::<Result<Vec<_>, _>>()?;
        Self::under(Method::for_weights(&weights), weights)
    }

    pub(crate) fn under(method: Method, mut weights: Vec<Weight>) -> Result<Self, String> {
        let has_mxfp4 = weights.iter().any(|weight| weight.format == Format::MXFP4);
        let keeps_e8m0 = method == Method::Fp8 && has_mxfp4 && weights.iter().all(Weight::has_e8m0);
        for weight in &mut weights {
            weight.format = method.stored_format(weight, keeps_e8m0)?;
        }
        // Engines multiply all experts with one kernel.
        let is_int4_expert = |weight: &&mut Weight| weight.is_expert() && weight.is_int4();
        let experts = Vec::from_iter(weights.iter_mut().filter(is_int4_expert));
        if let Some(group) = experts.iter().map(|weight| weight.format.block()[1]).min() {
            experts.into_iter().for_each(|weight| {
                weight.format = int4_like(weight.format, weight.format.scale(), group)
            });
        }
        let mut by_name = BTreeMap::new();
        for weight in weights {
            if let Some(other) = by_name.insert(weight.name.clone(), weight) {
                return Err(other.problem("two weights of this name"));
            }
        }
        Ok(Self { method, weights: by_name })
    }

    /// How often each scale and zero point of one of the weights, in its `own` format, is stored.
    pub fn repeats(&self, name: &str, own: Format) -> usize {
        let stored = &self.weights[name];
        if stored.is_int4() { own.block()[1] / stored.format.block()[1] } else { 1 }
    }

    /// The tensors of one of the weights.
    pub fn slots(&self, name: &str) -> Vec<Slot> {
        let weight @ Weight { format, shape, .. } = &self.weights[name];
        let (batch, [rows, cols]) = (&shape[..shape.len() - 2], weight.matrix());
        let slot = |part, suffix: &str, dtype, shape: &[usize]| Slot {
            part,
            name: format!("{name}{suffix}"),
            dtype,
            shape: [batch, shape].concat(),
        };
        let (values, grid) = (format.value_shape(rows, cols), format.scale_shape(rows, cols));
        let scale_type = match format.scale() {
            DType::E8M0 if self.method == Method::Fp8 => Dtype::E8M0,
            DType::E8M0 => Dtype::U8,
            DType::E4M3 => Dtype::E4M3,
            DType::BF16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            _ => Dtype::F32,
        };
        let scales = |suffix| slot(Part::Scales, suffix, scale_type, &grid);
        match (self.method, format.element()) {
            (Method::Fp8 | Method::Mxfp8, element) => vec![
                slot(
                    Part::Values,
                    "",
                    if element == DType::E4M3 { Dtype::E4M3 } else { Dtype::I8 },
                    &values,
                ),
                Slot { name: scales::standard_name(name), ..scales("") },
            ],
            (Method::Mxfp4, _) => vec![
                slot(Part::Values, "_blocks", Dtype::U8, &[rows, grid[1], values[1] / grid[1]]),
                scales("_scales"),
            ],
            (Method::CompressedTensors, DType::E4M3) => {
                vec![slot(Part::Values, "", Dtype::E4M3, &values), scales("_scale")]
            }
            (Method::CompressedTensors, DType::E2M1x2) => {
                let global = slot(Part::GlobalScale, "_global_scale", Dtype::F32, &[1]);
                let always = [slot(Part::Values, "_packed", Dtype::U8, &values), scales("_scale")];
                always.into_iter().chain(format.takes_tensor_scale().then_some(global)).collect()
            }
            (Method::CompressedTensors, _) => {
                let words = [rows.div_ceil(PER_WORD), grid[1]];
                let zero_points = slot(Part::ZeroPoints, "_zero_point", Dtype::I32, &words);
                let always = [
                    slot(Part::Values, "_packed", Dtype::I32, &[rows, cols / PER_WORD]),
                    scales("_scale"),
                    slot(Part::Shape, "_shape", Dtype::I64, &[2]),
                ];
                always.into_iter().chain(format.has_zero_points().then_some(zero_points)).collect()
            }
        }
    }
}

impl Method {
    pub(crate) fn for_weights(weights: &[Weight]) -> Self {
        let all = |holds: fn(&Weight) -> bool| weights.iter().all(holds);
        let is_block_fp8 = |weight: &Weight| weight.is_fp8() && weight.format.block()[0] > 1;
        if all(|weight| weight.format == Format::MXFP8) && !all(|weight| !weight.is_expert()) {
            // transformers cannot merge compressed-tensors' MXFP8 experts.
            Self::Mxfp8
        } else if all(|weight| weight.format == Format::MXFP4) && !weights.is_empty() {
            if all(Weight::is_linear) { Self::CompressedTensors } else { Self::Mxfp4 }
        } else if !all(Weight::is_linear)
            || weights.iter().all(|weight| is_block_fp8(weight) || weight.is_mxfp4_expert())
        {
            Self::Fp8
        } else {
            Self::CompressedTensors
        }
    }

    fn stored_format(self, weight: &Weight, keeps_e8m0: bool) -> Result<Format, String> {
        let (format, cols) = (weight.format, weight.matrix()[1]);
        let is_held = match self {
            Self::Fp8 if weight.is_fp8() => format.block()[1] >= scales::BLOCK,
            Self::Fp8 => weight.is_mxfp4_expert(),
            Self::Mxfp8 => format == Format::MXFP8,
            Self::Mxfp4 => !weight.is_linear(),
            Self::CompressedTensors => weight.is_linear(),
        };
        if !is_held {
            let what = format!("{format} in a checkpoint that has stacks of experts like these");
            return Err(weight.problem(&what));
        }
        let fitted = fitted(format, cols)
            .ok_or_else(|| weight.problem(&format!("{format} with a K of {cols}")))?;
        Ok(match weight.is_fp8() && format != Format::MXFP8 && !keeps_e8m0 {
            true => Format::new(DType::E4M3, DType::F32, format.block()).unwrap_or(format),
            false => fitted,
        })
    }
}

/// Only block FP8 may end a row in a partial block. INT4 has smaller groups to repeat its scales in.
pub(crate) fn fitted(format: Format, cols: usize) -> Option<Format> {
    let group = format.block()[1];
    match format.element() {
        DType::E4M3 if format != Format::MXFP8 => Some(format),
        DType::I4x2 => (int4::GROUPS.into_iter())
            .find(|&size| size <= group && cols.is_multiple_of(size))
            .map(|size| int4_like(format, format.scale(), size)),
        _ => cols.is_multiple_of(group).then_some(format),
    }
}

/// The same INT4 with other scales.
pub(crate) fn int4_like(int4: Format, scale: DType, group: usize) -> Format {
    let symmetric = Format::new(int4.element(), scale, [1, group]);
    let format = if int4.has_zero_points() {
        symmetric.and_then(Format::with_zero_points)
    } else {
        symmetric
    };
    format.expect("INT4 has groups of each size")
}
