//! A model's weights by name, whether its tensors or its config told of them.

use std::collections::BTreeMap;

use ferrogemm::internals::{Input, ProductKind};
use ferrogemm::{DType, Format};

/// The weights of one projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub kind: ProductKind,
    /// How many there are, if each expert has one.
    pub experts: Option<usize>,
    /// N and K.
    pub shape: [usize; 2],
    pub bias: Option<DType>,
    /// Whether a checkpoint has it as `[K, N]`.
    pub is_transposed: bool,
}

/// Projections by the last part of their names, such as `q_proj`.
pub type Module = BTreeMap<String, Matrix>;

#[derive(Clone)]
pub struct Model {
    /// By their dotted names, such as `model.layers.0.self_attn`.
    pub modules: BTreeMap<String, Module>,
    /// The type that it computes in.
    pub float: DType,
    /// Whether it has tensors that steer the choice of experts.
    pub has_routing_bias: bool,
}

impl Model {
    pub fn new(float: DType) -> Self {
        Self { modules: BTreeMap::new(), float, has_routing_bias: false }
    }

    /// Returns the matrix that had this dotted name before.
    pub fn insert(&mut self, name: &str, matrix: Matrix) -> Option<Matrix> {
        let (module, projection) = name.rsplit_once('.').unwrap_or(("", name));
        self.modules.entry(module.into()).or_default().insert(projection.into(), matrix)
    }

    /// The same model, with other kinds of product.
    pub fn with_kinds(&self, kind_of: impl Fn(&Matrix) -> ProductKind) -> Self {
        let mut model = self.clone();
        for matrix in model.modules.values_mut().flat_map(Module::values_mut) {
            matrix.kind = kind_of(matrix);
        }
        model
    }
}

impl Matrix {
    /// The layouts that it may be multiplied in, as values of `is_transposed`. Loaders differ on
    /// whether they keep a transposed one, which only square blocks of scales allow.
    pub fn layouts(&self) -> &'static [bool] {
        match self.kind.inputs[1] {
            Input::Plain(_) | Input::Scaled(Format::FP8_BLOCK) if self.is_transposed => {
                &[false, true]
            }
            _ => &[false],
        }
    }
}

/// The 16-bit type in which a model that computes in `float` meets weights.
pub fn in_16_bits(float: DType) -> DType {
    if float == DType::F16 { float } else { DType::BF16 }
}

/// The product that `linear` and `moe` make of weights in this format, or of unquantized ones.
pub fn usual_kind(format: Option<Format>, float: DType) -> ProductKind {
    let plain = Input::Plain(in_16_bits(float));
    let activations = match format {
        Some(Format::FP8_BLOCK | Format::FP8_TOKEN | Format::FP8_ROW) => {
            Input::Scaled(Format::FP8_TOKEN)
        }
        Some(format) if !has_four_bits(format) => Input::Scaled(Format::MXFP8),
        _ => plain,
    };
    ProductKind { inputs: [activations, format.map_or(plain, Input::Scaled)], accumulates: false }
}

pub fn has_four_bits(format: Format) -> bool {
    format.element().values_per_element() == 2
}
