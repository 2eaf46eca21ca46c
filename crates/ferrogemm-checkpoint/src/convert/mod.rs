//! Writes a model with its weights in one quantized format.

mod choice;
mod extras;
mod layer;
mod pieces;
mod rounding;
mod stacks;
mod staging;
mod summary;
mod tensor_scales;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use choice::Choice;
use ferrogemm::{DType, Format};
use layer::Layer;
use serde_json::{Value, json};
use stacks::Family;
use staging::Staging;
pub use summary::Summary;
use tensor_scales::TensorScales;
use transfer::Transfer;

use crate::checkpoint::CONFIG_FILE;
use crate::error::At;
use crate::json::{self, Object};
use crate::written::{Layout, Method};
use crate::{Checkpoint, Entry, Error, Pattern, Result, scheme, shards, stored};

/// What calibration leaves beside a weight. The result has dynamic activations, and new scales.
const CALIBRATION: [&str; 7] = [
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_scale_ub",
    "weight_global_scale",
    "weight_scale",
    "weight_zero_point",
];

/// A plan to rewrite a checkpoint with quantized weights, in a layout that other tools read.
///
/// Embeddings, norms, routers and the output head stay as they are. Weights that have the format
/// already only change their layout.
pub struct Conversion<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Object,
    family: Family,
    choice: Choice<'a>,
    layout: Layout,
}

impl<'a> Conversion<'a> {
    /// To E4M3 weights with FP32 scales for blocks of 128x128. Stacked experts are among them only
    /// where unmodified transformers reads the result on any device.
    ///
    /// Leaves the layers that `skip` picks alone too. Each pattern must pick one.
    pub fn new(checkpoint: &'a Checkpoint, skip: &[Pattern]) -> Result<Self> {
        Self::plan(checkpoint, None, skip)
    }

    /// As [`Conversion::new`], to [`Format::FP8_BLOCK`], [`Format::MXFP8`], [`Format::MXFP4`],
    /// [`Format::NVFP4`] or any INT4, whose scales are FP16 where the weights are. It takes the
    /// stacked experts of every model that it knows.
    pub fn to(checkpoint: &'a Checkpoint, format: Format, skip: &[Pattern]) -> Result<Self> {
        Self::plan(checkpoint, Some(format), skip)
    }

    fn plan(checkpoint: &'a Checkpoint, asked: Option<Format>, skip: &[Pattern]) -> Result<Self> {
        let (folder, format) = (&checkpoint.folder, asked.unwrap_or(Format::FP8_BLOCK));
        if !Self::writes(format) {
            return Err(Error::new(folder, format!("it cannot be converted to {format}")));
        }
        let config =
            checkpoint.config.as_ref().ok_or("this folder has no config.json").at(folder)?;
        let family = Family::of(config);
        let choice = Choice::new(checkpoint, format, skip, family, asked.is_none())?;
        let weights = Vec::from_iter(choice.layers.values().flatten().map(|it| it.weight.clone()));
        if weights.is_empty() {
            let reasons = Vec::from_iter(BTreeSet::from_iter(choice.kept.values().copied()));
            let why = if reasons.is_empty() { "" } else { ". Left out: " };
            let problem = format!("no weight is left to quantize{why}{}", reasons.join("; "));
            return Err(Error::new(folder, problem));
        }
        let is_split = choice.layers.values().any(|layers| layers.len() > 1);
        let method = match family {
            Family::Llama4 if is_split => Method::CompressedTensors,
            _ => Method::for_weights(&weights),
        };
        let layout = Layout::under(method, weights).at(folder)?;
        Ok(Self { checkpoint, config, family, choice, layout })
    }

    /// Whether [`Conversion::to`] takes this format.
    #[doc(hidden)]
    pub fn writes(format: Format) -> bool {
        [Format::FP8_BLOCK, Format::MXFP8, Format::MXFP4, Format::NVFP4].contains(&format)
            || (format.element() == DType::I4x2 && format.block()[0] == 1)
    }

    /// The sum of what [`Conversion::write`] reports as it goes.
    pub fn source_bytes(&self) -> u64 {
        self.entries().map(|entry| entry.bytes() as u64).sum()
    }

    /// Makes the folder `target`, which must not exist or be empty. It appears whole or not at
    /// all. `advance` is told of the source's bytes as they are done.
    pub fn write(&self, target: &Path, mut advance: impl FnMut(u64)) -> Result<Summary> {
        let folder = &self.checkpoint.folder;
        let (extras, mut not_copied) = extras::list(folder)?;
        let staging = Staging::new(target)?;
        let mut sources = BTreeMap::<&Path, Vec<&Entry>>::new();
        self.entries().for_each(|entry| sources.entry(entry.path()).or_default().push(entry));
        let is_source =
            |file: &PathBuf| sources.keys().any(|path| path.file_name() == Some(file.as_os_str()));
        not_copied.retain(|file| !is_source(file) && file != Path::new(shards::INDEX_FILE));
        let (mut summary, mut weight_map) =
            (Summary { not_copied, ..self.summary() }, Object::new());
        let mut tensor_scales = TensorScales::new(self.checkpoint, &self.choice);
        for (index, (source, entries)) in sources.iter().enumerate() {
            let name = match sources.len() {
                1 => shards::SINGLE_FILE.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let (path, mut transfers) = (staging.path.join(&name).into(), Vec::new());
            for entry in entries {
                let transfer = Transfer::new(entry, &self.choice, &self.layout, &path);
                for tensor in &transfer.tensors {
                    summary.bytes += tensor.bytes() as u64;
                    if weight_map.insert(tensor.name.clone(), name.clone().into()).is_some() {
                        let problem = "the result would have two tensors of this name";
                        return Err(Error::new(entry.path(), problem).about(&tensor.name));
                    }
                }
                transfers.push(transfer);
            }
            let tensors = transfers.iter_mut().flat_map(|transfer| &mut transfer.tensors);
            let mut file = File::create(&path).at(&path)?;
            file.write_all(&stored::lay_out(source, tensors.collect())?).at(&path)?;
            transfers.iter().try_for_each(|it| it.run(&file, &mut tensor_scales, &mut advance))?;
        }
        let write_json = |name, value: Value| {
            let path = staging.path.join(name);
            json::write(&path, &value).at(&path)
        };
        if sources.len() > 1 {
            let index =
                json!({"metadata": {"total_size": summary.bytes}, "weight_map": weight_map});
            write_json(shards::INDEX_FILE, index)?;
        }
        write_json(CONFIG_FILE, self.new_config())?;
        for file in extras {
            extras::copy(&folder.join(&file), &staging.path.join(&file))?;
        }
        staging.publish().map(|()| summary)
    }

    fn entries(&self) -> impl Iterator<Item = &'a Entry> {
        self.checkpoint.entries().filter(|entry| !self.is_calibration(entry))
    }

    fn is_calibration(&self, entry: &Entry) -> bool {
        let weight = CALIBRATION.iter().find_map(|end| {
            let stem = entry.name().strip_suffix(end)?;
            let of_stack = || self.checkpoint.get(stem.strip_suffix('_')?);
            self.checkpoint.get(&format!("{stem}weight")).or_else(of_stack)
        });
        weight.is_some_and(|weight| {
            let is_chosen = self.choice.layers.contains_key(weight.name());
            weight.format().is_some() || (is_chosen && self.checkpoint.has_scheme())
        })
    }

    /// The weights of the result, each with its source.
    fn layers(&self) -> impl Iterator<Item = (&'a Entry, &Layer)> {
        self.checkpoint.entries().flat_map(|entry| {
            self.choice.layers.get(entry.name()).into_iter().flatten().map(move |it| (entry, it))
        })
    }

    fn new_config(&self) -> Value {
        // DeepSeek V4 says apart from its scheme that experts are FP4 under FP8's names.
        let is_stale = |name: &str, value: &Value| {
            scheme::FIELDS.contains(&name) || (name == "expert_dtype" && value == "fp4")
        };
        let forget = |fields: &mut Object| fields.retain(|name, value| !is_stale(name, value));
        let mut config = self.config.clone();
        forget(&mut config);
        for section in json::TEXT_SECTIONS {
            config.get_mut(section).and_then(Value::as_object_mut).map(forget);
        }
        let mut scheme =
            self.layout.quantization_config(self.choice.kept.keys().map(String::as_str));
        if let tables @ [_, ..] = &self.checkpoint.scheme.tables[..] {
            scheme["modules_to_convert"] = tables.into();
        }
        config.insert(scheme::FIELDS[0].into(), scheme);
        config.into()
    }
}
