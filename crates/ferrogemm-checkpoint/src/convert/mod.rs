//! Writes a model in the standard block-FP8 layout.

mod choice;
mod extras;
mod staging;
mod transfer;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use choice::Choice;
use serde_json::{Value, json};
use staging::Staging;
use transfer::Transfer;

use crate::checkpoint::CONFIG_FILE;
use crate::error::At;
use crate::json::{self, Object};
use crate::scales::BLOCK;
use crate::{Checkpoint, Entry, Error, Pattern, Result, scheme, shards, stored};

/// The result has dynamic activations, so an FP8 layer's scales for static ones go.
const ACTIVATION_SCALES: [&str; 3] = [".activation_scale", ".input_scale", ".input_scale_ub"];

/// A plan to rewrite a checkpoint with E4M3 weights and FP32 scales for blocks of 128x128.
///
/// Embeddings, norms, routers and the output head stay as they are. If the source has FP8 weights
/// already, only their layout changes.
pub struct Conversion<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Object,
    choice: Choice<'a>,
}

/// What a conversion did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// FP8 weights in the result.
    pub quantized: usize,
    /// Those that had other FP8 blocks, and so were rounded a second time.
    pub rounded_again: usize,
    /// Those with an axis that is no multiple of 128.
    pub with_partial_blocks: usize,
    /// Whether the model has GPT-2's Conv1D layers, whose weights stay `[K, N]`.
    pub has_conv1d: bool,
    /// How many matrices were left as they were, for each reason.
    pub kept: BTreeMap<&'static str, usize>,
    /// What the source's folder has and the result lacks, such as weights in other files.
    pub not_copied: Vec<PathBuf>,
    /// The size of the new tensors.
    pub bytes: u64,
}

impl<'a> Conversion<'a> {
    /// Leaves the layers that `skip` picks alone too. Each pattern must pick one.
    pub fn new(checkpoint: &'a Checkpoint, skip: &[Pattern]) -> Result<Self> {
        let folder = &checkpoint.folder;
        let config =
            checkpoint.config.as_ref().ok_or("this folder has no config.json").at(folder)?;
        let conversion = Self { checkpoint, config, choice: Choice::new(checkpoint, skip)? };
        if !conversion.entries().any(|entry| conversion.becomes_fp8(entry)) {
            return Err(Error::new(folder, "no weight is left to quantize"));
        }
        Ok(conversion)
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
            (Summary { not_copied, ..Summary::default() }, Object::new());
        for (index, entries) in sources.values().enumerate() {
            let name = match sources.len() {
                1 => shards::SINGLE_FILE.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            for transfer in
                self.write_shard(entries, staging.path.join(&name).into(), &mut advance)?
            {
                summary.count(&transfer);
                for tensor in [transfer.values].into_iter().chain(transfer.scales) {
                    summary.bytes += tensor.bytes() as u64;
                    weight_map.insert(tensor.name, name.clone().into());
                }
            }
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
        self.choice.kept.values().for_each(|reason| *summary.kept.entry(reason).or_default() += 1);
        staging.publish().map(|()| summary)
    }

    fn entries(&self) -> impl Iterator<Item = &'a Entry> {
        let checkpoint = self.checkpoint;
        checkpoint.entries().filter(|entry| {
            let module = ACTIVATION_SCALES.iter().find_map(|end| entry.name().strip_suffix(end));
            let weight = module.and_then(|module| checkpoint.get(&format!("{module}.weight")));
            weight.and_then(Entry::scales).is_none()
        })
    }

    fn becomes_fp8(&self, entry: &Entry) -> bool {
        let is_chosen = |(module, _)| self.choice.quantized.contains(module);
        entry.scales().is_some() || choice::matrix(entry).is_some_and(is_chosen)
    }

    fn write_shard(
        &self,
        entries: &[&'a Entry],
        path: Arc<Path>,
        advance: &mut dyn FnMut(u64),
    ) -> Result<Vec<Transfer<'a>>> {
        let describe = |entry: &&'a Entry| Transfer::new(entry, self.becomes_fp8(entry), &path);
        let mut transfers = Vec::from_iter(entries.iter().map(describe));
        let tensors = (transfers.iter_mut())
            .flat_map(|transfer| [&mut transfer.values].into_iter().chain(&mut transfer.scales));
        let mut file = File::create(&path).at(&path)?;
        file.write_all(&stored::lay_out(tensors.collect())).at(&path)?;
        transfers.iter().try_for_each(|transfer| transfer.run(&file, advance))?;
        Ok(transfers)
    }

    fn new_config(&self) -> Value {
        let forget =
            |fields: &mut Object| fields.retain(|name, _| !scheme::FIELDS.contains(&&**name));
        let mut config = self.config.clone();
        forget(&mut config);
        for section in json::TEXT_SECTIONS {
            config.get_mut(section).and_then(Value::as_object_mut).map(forget);
        }
        let scheme = self.choice.quantization_config(&self.checkpoint.scheme.tables);
        config.insert(scheme::FIELDS[0].into(), scheme);
        config.into()
    }
}

impl Summary {
    fn count(&mut self, transfer: &Transfer<'_>) {
        if transfer.scales.is_some() {
            let mut matrix = transfer.values.shape.iter().rev().take(2);
            self.quantized += 1;
            self.has_conv1d |= choice::matrix(transfer.source)
                .is_some_and(|(module, [rows, cols])| module.ends_with(".c_attn") && rows < cols);
            self.rounded_again += usize::from(transfer.rounds_again());
            self.with_partial_blocks += usize::from(matrix.any(|size| !size.is_multiple_of(BLOCK)));
        }
    }
}
