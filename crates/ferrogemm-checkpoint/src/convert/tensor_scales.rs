//! NVFP4's scale for each matrix, which the projections that engines fuse must share.

use std::collections::{BTreeMap, BTreeSet};

use ferrogemm::{Stream, Tensor, TensorMut, TensorScale};

use super::choice::Choice;
use super::layer::Layer;
use super::pieces::{Opened, pieces};
use crate::{Checkpoint, Entry, Result};

const FUSED: [&[&str]; 9] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["wq", "wk", "wv"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["wq_a", "wkv", "wkv_a"],
    &["in_proj_qkv", "in_proj_z"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["wi_0", "wi_1"],
];

/// A parent module, and the first of the layers in it that share a scale.
type Group<'a> = (&'a str, &'a str);

/// Reads a source just before it is written, so that the second reading finds it cached.
pub(super) struct TensorScales<'a> {
    unread: BTreeMap<Group<'a>, Vec<(&'a Entry, &'a [Layer])>>,
    read: BTreeSet<&'a str>,
    largest: BTreeMap<Group<'a>, f32>,
}

fn group(layer: &Layer) -> Option<Group<'_>> {
    let module = layer.weight.module();
    let (parent, last) = module.rsplit_once('.').unwrap_or(("", module));
    let first = FUSED.iter().find(|names| names.contains(&last)).map_or(last, |names| names[0]);
    (layer.weight.format.takes_tensor_scale() && !layer.is_exact).then_some((parent, first))
}

impl<'a> TensorScales<'a> {
    pub fn new(checkpoint: &'a Checkpoint, choice: &'a Choice) -> Self {
        let mut unread = BTreeMap::<_, Vec<_>>::new();
        for entry in checkpoint.entries() {
            let layers = choice.layers.get(entry.name()).map_or(&[][..], Vec::as_slice);
            layers
                .iter()
                .filter_map(group)
                .for_each(|key| unread.entry(key).or_default().push((entry, layers)));
        }
        Self { unread, read: BTreeSet::new(), largest: BTreeMap::new() }
    }

    /// For a layer that is to be rounded to NVFP4.
    pub fn of(&mut self, layer: &'a Layer) -> Result<Option<f32>> {
        let Some(key) = group(layer) else { return Ok(None) };
        for (entry, layers) in self.unread.remove(&key).unwrap_or_default() {
            if self.read.insert(entry.name()) {
                self.survey(entry, layers)?;
            }
        }
        Ok(self.largest.get(&key).copied())
    }

    fn survey(&mut self, entry: &Entry, layers: &'a [Layer]) -> Result<()> {
        let source = Opened::new(entry)?;
        for (layer, key) in layers.iter().filter_map(|layer| Some((layer, group(layer)?))) {
            for piece in pieces(layer) {
                let scale = tensor_scale(&source.numbers(layer, &piece)?, piece.shape(layer));
                let largest = self.largest.entry(key).or_default();
                *largest = largest.max(scale.map_err(|error| entry.stored.error(error))?);
            }
        }
        Ok(())
    }
}

fn tensor_scale(numbers: &[f32], shape: [usize; 2]) -> ferrogemm::Result<f32> {
    let mut scale = [0.0];
    TensorScale::new(Tensor::from_slice(numbers, &shape)?)
        .run(&Stream::cpu(), TensorMut::from_slice(&mut scale, &[])?)?;
    Ok(scale[0])
}
