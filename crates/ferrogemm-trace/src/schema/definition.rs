//! A Definition: an operation's signature and its reference in Python.

use std::collections::{HashMap, HashSet};

use ferrogemm_checkpoint::dtype::Dtype;

use crate::document::Value;
use crate::field::Field;
use crate::findings::Place;

#[derive(Clone, Copy)]
pub struct DType {
    pub name: &'static str,
    pub stored: Dtype,
}

/// As torch names them, but for `float4_e2m1`, whose element is a pair of values.
const DTYPES: [&str; 11] = [
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "int64",
    "int32",
    "int16",
    "int8",
    "bool",
];

impl DType {
    fn named(name: &'static str) -> Option<Self> {
        let stored = match name {
            "float4_e2m1" => Dtype::FP4_PAIR,
            _ => Dtype::from_torch_name(name)?,
        };
        Some(Self { name, stored })
    }

    /// The size of a tensor of this shape, or `u64::MAX` if that is less.
    pub fn bytes(self, shape: &[u64]) -> u64 {
        shape.iter().fold(self.stored.size as u64, |bytes, &size| bytes.saturating_mul(size))
    }
}

pub struct Tensor {
    pub name: String,
    /// The names of its axes. Without them it is a Python number.
    pub shape: Option<Vec<String>>,
    pub dtype: DType,
}

/// Python source, and where it stands.
pub struct Code {
    pub text: String,
    pub place: Place,
}

pub struct Definition {
    pub place: Place,
    pub name: String,
    pub op_type: String,
    /// Constant axes have a size here. Workloads give the others theirs.
    pub axes: HashMap<String, Option<u64>>,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub reference: Code,
    pub constraints: Vec<Code>,
}

impl Definition {
    pub fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let name = field.required("name", |name| Some((name.filled_text()?, name.place.clone())));
        let op_type = field.required("op_type", Field::filled_text);
        let axes = field.required("axes", |axes| axes.entries(|_, axis| read_axis(axis)));
        // An axis with a fault of its own is still declared.
        let declared = field.get("axes").and_then(|axes| match &axes.node.value {
            Value::Table(entries) => Some(entries.iter().map(|axis| axis.0.as_str()).collect()),
            _ => None,
        });
        let mut names = HashSet::new();
        let [inputs, outputs] = ["inputs", "outputs"].map(|key| {
            let tensors = field.required(key, |tensors| {
                tensors.entries(|name, tensor| match names.insert(name.to_owned()) {
                    true => read_tensor(name, tensor, declared.as_ref()),
                    false => tensor.fault("is also the name of an input"),
                })
            });
            Some(tensors?.into_iter().map(|entry| entry.1).collect())
        });
        let reference = field.required("reference", read_code);
        let constraints = field.optional("constraints", |list| list.items(read_code));
        field.optional("tags", |tags| tags.items(Field::filled_text));
        field.nullable("description", Field::text);
        let (name, place) = name?;
        Some(Self {
            place,
            name,
            op_type: op_type?,
            axes: axes?.into_iter().collect(),
            inputs: inputs?,
            outputs: outputs?,
            reference: reference?,
            constraints: constraints.unwrap_or_default(),
        })
    }

    pub fn constant(&self, axis: &str) -> Option<u64> {
        *self.axes.get(axis)?
    }

    pub fn is_top_k_indexer(&self) -> bool {
        self.name.starts_with("dsa_topk_indexer")
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.outputs)
    }
}

fn read_code(field: &Field) -> Option<Code> {
    Some(Code { text: field.filled_text()?, place: field.place.clone() })
}

fn read_axis(axis: &Field) -> Option<Option<u64>> {
    axis.object()?;
    axis.nullable("description", Field::text);
    // flashinfer-bench leaves out a type that it was not given.
    let is_constant = match axis.get("type") {
        Some(kind) => kind.one_of(&["const", "var"])? == "const",
        None => axis.get("value").is_some(),
    };
    if is_constant { axis.required("value", Field::size).map(Some) } else { Some(None) }
}

fn read_tensor(name: &str, tensor: &Field, axes: Option<&HashSet<&str>>) -> Option<Tensor> {
    tensor.object()?;
    tensor.nullable("description", Field::text);
    let read_axis_name = |field: &Field| {
        let axis = field.filled_text()?;
        let is_declared = axes.is_none_or(|axes| axes.contains(axis.as_str()));
        if is_declared { Some(axis) } else { field.expected("the name of one of the axes") }
    };
    let shape = tensor.required("shape", |shape| match shape.node.value {
        Value::Null => Some(None),
        _ => shape.items(read_axis_name).map(Some),
    });
    let dtype = tensor.required("dtype", |dtype| DType::named(dtype.one_of(&DTYPES)?))?;
    Some(Tensor { name: name.into(), shape: shape?, dtype })
}
