//! A Workload: sizes for a definition's variable axes, and where its inputs come from.

use serde_json::{Value, json};

use super::{Definition, Tensor};
use crate::document::{self, float_json};
use crate::field::{Field, Number};
use crate::findings::Place;

pub enum Input {
    Random,
    Scalar(Value),
    Stored { path: String, key: String },
}

pub struct Workload {
    pub place: Place,
    pub uuid: String,
    pub axes: Vec<(String, u64)>,
    pub inputs: Vec<(String, Input)>,
}

impl Workload {
    pub fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let uuid = field.required("uuid", Field::filled_text);
        let axes = field.required("axes", |axes| axes.entries(|_, size| size.size()));
        let inputs = field.required("inputs", |all| all.entries(|_, input| read_input(input)));
        Some(Self { place: field.place.clone(), uuid: uuid?, axes: axes?, inputs: inputs? })
    }

    pub fn to_json(&self) -> Value {
        let inputs = self.inputs.iter().map(|(name, input)| match input {
            Input::Random => (name, json!({"type": "random"})),
            Input::Scalar(value) => (name, json!({"type": "scalar", "value": value})),
            Input::Stored { path, key } => {
                (name, json!({"type": "safetensors", "path": path, "tensor_key": key}))
            }
        });
        let axes: Value = self.axes.iter().cloned().collect();
        json!({"uuid": self.uuid, "axes": axes, "inputs": inputs.collect::<Value>()})
    }

    /// An input that is not listed is random.
    pub fn input(&self, name: &str) -> &Input {
        self.inputs.iter().find(|input| input.0 == name).map_or(&Input::Random, |input| &input.1)
    }

    pub fn size(&self, definition: &Definition, axis: &str) -> Option<u64> {
        let given = || self.axes.iter().find(|given| given.0 == axis).map(|given| given.1);
        definition.constant(axis).or_else(given)
    }

    /// Empty for a scalar. A workload that lacks an axis does not get past the folder's checks.
    pub fn shape(&self, definition: &Definition, tensor: &Tensor) -> Vec<u64> {
        tensor.shape.iter().flatten().filter_map(|axis| self.size(definition, axis)).collect()
    }

    /// Such as `M=16 N=4`.
    pub fn label(&self) -> String {
        let sizes: Vec<_> = self.axes.iter().map(|(axis, size)| format!("{axis}={size}")).collect();
        if sizes.is_empty() { self.uuid.clone() } else { sizes.join(" ") }
    }
}

fn read_input(input: &Field) -> Option<Input> {
    input.object()?;
    let kind = match input.get("type") {
        Some(kind) => kind.one_of(&["random", "scalar", "safetensors"])?,
        None if input.get("path").is_some() => "safetensors",
        None if input.get("value").is_some() => "scalar",
        None => "random",
    };
    match kind {
        "random" => Some(Input::Random),
        "scalar" => input.required("value", read_scalar).map(Input::Scalar),
        _ => {
            let [path, key] =
                ["path", "tensor_key"].map(|key| input.required(key, Field::filled_text));
            Some(Input::Stored { path: path?, key: key? })
        }
    }
}

fn read_scalar(field: &Field) -> Option<Value> {
    if let document::Value::Bool(flag) = field.node.value {
        return Some(flag.into());
    }
    Some(match field.number()? {
        Number::Whole(number) => number.into(),
        Number::Real(number) => float_json(number),
    })
}
