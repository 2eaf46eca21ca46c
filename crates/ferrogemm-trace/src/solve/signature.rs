//! Matches a definition's tensors against the ones that a recipe expects.

use std::collections::HashMap;

use crate::schema::Definition;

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
