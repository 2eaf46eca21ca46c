//! Which stored tensors make up each quantized weight. Within a scheme, the tensors decide.

mod fp4;
pub(crate) mod int4;
mod leftovers;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};

use ferrogemm::{DType, Format};

use crate::dtype::Dtype;
use crate::error::quoted;
use crate::scales::{self, Scales};
use crate::scheme::Scheme;
use crate::shards::Tensors;
use crate::stored::Stored;
use crate::weight::Scaling;
use crate::{Entry, Result};

/// What makes stored values a weight.
#[derive(Clone, Debug)]
pub(crate) struct Quantization {
    pub name: String,
    /// Of the values as they are given out.
    pub value_shape: Vec<usize>,
    pub format: Format,
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub(crate) enum Layout {
    Fp8(Scales),
    Fp4(fp4::Fp4),
    Int4(Box<int4::Int4>),
}

impl Layout {
    /// The stored tensors other than the values.
    pub fn companions(&self) -> Vec<&Stored> {
        match self {
            Self::Fp8(scales) => vec![&scales.stored],
            Self::Fp4(fp4) => fp4.companions(),
            Self::Int4(int4) => int4.companions(),
        }
    }

    pub fn read_scaling(&self) -> Result<Scaling> {
        match self {
            Self::Fp8(scales) => {
                let scales = scales.read()?.into_iter().flat_map(f32::to_le_bytes).collect();
                Ok(Scaling { scales, ..Scaling::default() })
            }
            Self::Fp4(fp4) => fp4.read_scaling(),
            Self::Int4(int4) => int4.read_scaling(),
        }
    }
}

/// The tensors that no weight has used up yet, and what is known of them.
struct Pool<'a> {
    tensors: Tensors,
    scheme: &'a Scheme,
    /// A scheme is declared and all files are here, so that nothing quantized may be left over.
    is_strict: bool,
}

type Finder = fn(&Pool, &Stored) -> Result<Option<Quantization>>;

/// `is_whole` is false for one shard of several, whose partners may be in the others.
pub(crate) fn entries(
    tensors: Tensors,
    scheme: &Scheme,
    is_whole: bool,
) -> Result<BTreeMap<String, Entry>> {
    let mut pool = Pool { tensors, scheme, is_strict: scheme.is_declared && is_whole };
    let mut entries = BTreeMap::<String, Entry>::new();
    let mut add = |entry: Entry| match entries.entry(entry.name().to_owned()) {
        Vacant(place) => {
            place.insert(entry);
            Ok(())
        }
        Occupied(other) => {
            let [name, other] = [entry.name(), &other.get().stored.name].map(quoted);
            Err(entry.stored.error(format!("both it and {other} stand for {name}")))
        }
    };
    // NVFP4 goes first, or its E4M3 scales would pass for weights.
    for find in [four_bit as Finder, fp8] {
        let is_narrow = |tensor: &&Stored| !tensor.dtype.is_wide_float();
        let names = pool.tensors.values().filter(is_narrow).map(|tensor| tensor.name.clone());
        for name in Vec::from_iter(names.filter(|name| !scheme.is_table(name))) {
            let Some(values) = pool.tensors.get(&name) else { continue };
            if let Some(quantization) = find(&pool, values)? {
                let entry =
                    Entry { stored: values.clone(), quantization: Some(quantization.into()) };
                entry.stored_names().into_iter().for_each(|name| _ = pool.tensors.remove(name));
                add(entry)?;
            }
        }
    }
    let plain = |stored| Entry { stored, quantization: None };
    let is_strict = pool.is_strict;
    pool.tensors.into_values().map(plain).try_for_each(add)?;
    leftovers::check(&entries, scheme, is_strict).map(|()| entries)
}

fn four_bit(pool: &Pool, values: &Stored) -> Result<Option<Quantization>> {
    let find = if values.dtype.size == 1 { fp4::find } else { int4::find };
    match find(pool, values) {
        // With no scheme to promise otherwise, integers that fit no layout are just integers.
        Err(_) if !pool.scheme.is_declared => Ok(None),
        found => found,
    }
}

fn fp8(pool: &Pool, values: &Stored) -> Result<Option<Quantization>> {
    let element = match values.dtype {
        Dtype::E4M3 => DType::E4M3,
        Dtype::E5M2 if pool.expects_scales(values) => DType::E5M2,
        _ => return Ok(None),
    };
    let scales = Scales::new(values, pool.scales_of(values, &values.name)?.clone(), pool.scheme)?;
    let block = scales.block.map(|side| if side == scales::WHOLE { Format::WHOLE } else { side });
    Ok(Some(Quantization {
        name: values.name.clone(),
        value_shape: values.shape.clone(),
        format: Format::new(element, DType::F32, block).map_err(|error| values.error(error))?,
        layout: Layout::Fp8(scales),
    }))
}

impl Pool<'_> {
    /// Whether values of a type that also has other uses are those of a quantized weight.
    fn expects_scales(&self, values: &Stored) -> bool {
        let is_stack = values.shape.len() == 3 && values.name.contains("experts.");
        let is_matrix = values.shape.len() >= 2 && module_of(&values.name).is_some();
        let is_scales = values.name.rsplit('.').next().is_some_and(|last| last.contains("scale"));
        let is_weight =
            (is_matrix || is_stack) && !is_scales && leftovers::owner(&values.name).is_none();
        (self.is_strict && is_weight)
            || scales::names(&values.name).any(|name| self.tensors.contains_key(&name))
    }

    /// The scales of the weight of this name, under whichever of their usual names they have.
    fn scales_of(&self, values: &Stored, weight: &str) -> Result<&Stored> {
        let mut found = scales::names(weight).filter_map(|name| self.tensors.get(&name));
        match (found.next(), found.next()) {
            (Some(scales), None) => Ok(scales),
            (Some(one), Some(other)) => {
                let [one, other] = [one, other].map(|scales| quoted(&scales.name));
                Err(values.error(format!("both {one} and {other} could be its scales")))
            }
            _ if values.name == weight => {
                self.partner(values, "scales", &scales::standard_name(weight))
            }
            _ => self.partner(values, "scales", &format!("{weight}_scale")),
        }
    }

    fn partner(&self, values: &Stored, what: &str, name: &str) -> Result<&Stored> {
        let missing = || values.error(format!("its {what} are missing: expected {}", quoted(name)));
        self.tensors.get(name).ok_or_else(missing)
    }
}

/// What comes before `weight` in such a name, with its dot.
pub(crate) fn module_of(name: &str) -> Option<&str> {
    before(name, "weight")
}

/// What comes before `last`, if that is a whole part of the name.
fn before<'a>(name: &'a str, last: &str) -> Option<&'a str> {
    name.strip_suffix(last).filter(|rest| rest.is_empty() || rest.ends_with('.'))
}
