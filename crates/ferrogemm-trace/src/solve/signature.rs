//! Matches a definition's tensors against the ones that a recipe expects.

use std::collections::HashMap;

use crate::schema::{Definition, Tensor};

pub const HALVES: &[&str] = &["float16", "bfloat16"];
pub const FLOATS: &[&str] = &["float16", "bfloat16", "float32"];
pub const E4M3: &[&str] = &["float8_e4m3fn"];
pub const F32: &[&str] = &["float32"];
pub const I32: &[&str] = &["int32"];
pub const INDICES: &[&str] = &["int32", "int64"];

pub const SCALAR: &str = "a scalar";

/// One argument: its name in the program, the types that it may have, and a letter for each axis.
#[derive(Clone, Copy)]
pub struct Parameter(pub &'static str, pub &'static [&'static str], pub &'static str);

/// The definition's axis for each letter.
pub struct Axes<'a> {
    definition: &'a Definition,
    names: HashMap<char, &'a str>,
}

/// `parameters` are the inputs and then the outputs, of which there are `outputs`.
pub fn bind<'a>(
    definition: &'a Definition,
    parameters: &[Parameter],
    outputs: usize,
) -> Result<Axes<'a>, String> {
    let inputs = parameters.len() - outputs;
    if (definition.inputs.len(), definition.outputs.len()) != (inputs, outputs) {
        let names: Vec<_> = parameters.iter().map(|parameter| parameter.0).collect();
        let (inputs, outputs) = (names[..inputs].join(", "), names[inputs..].join(", "));
        return Err(format!("expected the signature ({inputs}) -> ({outputs})"));
    }
    let mut names = HashMap::new();
    for (tensor, &Parameter(_, dtypes, letters)) in definition.tensors().zip(parameters) {
        if !dtypes.contains(&tensor.dtype.name) {
            let (name, found, dtypes) = (&tensor.name, tensor.dtype.name, dtypes.join(" or "));
            return Err(format!("`{name}` is {found}, where ferrogemm takes {dtypes}"));
        }
        let mut agrees = |(letter, axis): (char, &'a String)| {
            let first = *names.entry(letter).or_insert(axis.as_str());
            let size = definition.constant(axis);
            first == axis || size.is_some() && size == definition.constant(first)
        };
        let fits = tensor.shape.as_ref().map_or(letters == SCALAR, |shape| {
            letters != SCALAR
                && shape.len() == letters.len()
                && letters.chars().zip(shape).all(&mut agrees)
        });
        if !fits {
            let shape = match letters {
                SCALAR => SCALAR.into(),
                _ => format!("{:?}", letters.chars().collect::<Vec<_>>()).replace('\'', ""),
            };
            return Err(format!("expected `{}` to be {shape}", tensor.name));
        }
    }
    Ok(Axes { definition, names })
}

pub fn same_dtype<'a>(mut tensors: impl Iterator<Item = &'a Tensor>) -> Result<(), String> {
    let Some(first) = tensors.next() else { return Ok(()) };
    match tensors.find(|other| other.dtype.name != first.dtype.name) {
        Some(other) => Err(format!("`{}` and `{}` differ in type", first.name, other.name)),
        None => Ok(()),
    }
}

/// Some constants stand only in the name, as in `topk8_ng8_kg4`, and in the reference.
pub fn number_in_name(definition: &Definition, prefix: &str) -> Result<u64, String> {
    let number =
        definition.name.split('_').find_map(|word| word.strip_prefix(prefix)?.parse().ok());
    number.ok_or_else(|| format!("the name has no part such as {prefix}8"))
}

impl Axes<'_> {
    pub fn name(&self, letter: char) -> &str {
        self.names[&letter]
    }

    pub fn size(&self, letter: char) -> Result<u64, String> {
        let name = self.name(letter);
        self.definition.constant(name).ok_or_else(|| format!("the axis `{name}` is not constant"))
    }

    pub fn require(
        &self,
        letter: char,
        fits: impl Fn(u64) -> bool,
        what: &str,
    ) -> Result<(), String> {
        let (name, size) = (self.name(letter), self.size(letter)?);
        let reason = || format!("`{name}` is {size}, where ferrogemm takes {what}");
        fits(size).then_some(()).ok_or_else(reason)
    }

    /// Each pair of letters is an axis and the number of its blocks of 128.
    pub fn require_blocks(&self, pairs: &[(char, char)]) -> Result<(), String> {
        pairs.iter().try_for_each(|&(values, blocks)| {
            let expected = self.size(values)?.div_ceil(128);
            self.require(blocks, |size| size == expected, "one scale for each 128 values")
        })
    }
}
