//! Which weights a conversion quantizes, and how its config says so.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::checkpoint::CONFIG_FILE;
use crate::dtype::Dtype;
use crate::error::{At, quoted};
use crate::scales::BLOCK;
use crate::{Checkpoint, Entry, Error, Pattern, Result, Role, json};

/// A head that shares the embedding's table is not in the files, yet loaders must skip it.
const TIED_HEADS: [&str; 3] = ["lm_head", "predictions.decoder", "proj_out"];
/// transformers makes no FP8 layers of these, and on a GPU would take the values without scales.
const ALWAYS_WIDE: [&str; 4] =
    [".DenseReluDense.wo", ".compressor.wgate", ".compressor.wkv", ".indexer.weights_proj"];
/// A vocabulary is this many times longer than it is wide, and no other layer is.
const TABLE_ASPECT: usize = 8;

pub(super) struct Choice<'a> {
    /// The modules whose weights end up in FP8.
    pub quantized: BTreeSet<&'a str>,
    /// The other modules that have matrices, and why.
    pub kept: BTreeMap<&'a str, &'static str>,
}

/// The module of a weight matrix, and its shape.
pub(super) fn matrix(entry: &Entry) -> Option<(&str, [usize; 2])> {
    Some((entry.name().strip_suffix(".weight")?, entry.shape().try_into().ok()?))
}

fn is_always_wide(checkpoint: &Checkpoint, module: &str) -> bool {
    // torch's MultiheadAttention reads the weight of its output layer itself.
    let attention = module.strip_suffix("out_proj");
    attention.is_some_and(|parent| checkpoint.get(&format!("{parent}in_proj_weight")).is_some())
        || ALWAYS_WIDE.iter().any(|end| module.ends_with(end))
}

fn experts_of(name: &str) -> Option<&str> {
    name.find(".experts.").map(|start| &name[..start + ".experts".len()])
}

/// transformers skips every module whose name starts or ends with an entry of the list.
fn ends_of(module: &str) -> impl Iterator<Item = &str> {
    (1..module.len()).filter_map(|at| module.split_at_checked(at)).flat_map(<[_; 2]>::from)
}

impl<'a> Choice<'a> {
    pub fn new(checkpoint: &'a Checkpoint, skip: &[Pattern]) -> Result<Self> {
        let is_fp8 = checkpoint.entries().any(|entry| entry.scales().is_some());
        let config_path = checkpoint.folder.join(CONFIG_FILE);
        let listed = checkpoint.scheme.skipped.iter().filter(|_| !is_fp8).map(|text| text.parse());
        let listed: Vec<Pattern> =
            listed.collect::<std::result::Result<_, String>>().at(&config_path)?;
        let vocabulary = (checkpoint.config.as_ref())
            .and_then(|config| json::model_field(config, "vocab_size")?.as_u64());

        let mut choice = Self { quantized: BTreeSet::new(), kept: BTreeMap::new() };
        for entry in checkpoint.entries() {
            let Some((module, shape @ [rows, cols])) = matrix(entry) else {
                let is_stack = entry.shape().len() == 3 && entry.scales().is_none();
                // Granite's files have other names for what transformers loads as `experts`.
                let renamed = entry.name().contains("_moe.").then_some("experts");
                let experts = experts_of(entry.name()).or(renamed).filter(|_| is_stack);
                choice.kept.extend(experts.map(|experts| (experts, "stack of experts")));
                continue;
            };
            let is_picked_by = |patterns: &[Pattern]| patterns.iter().any(|p| p.matches(module));
            let reason = if entry.scales().is_some() && is_picked_by(skip) {
                return Err(entry.stored.error("it is FP8 already, so it cannot be skipped"));
            } else if entry.scales().is_some() {
                None
            } else if entry.stored.dtype.size == 1 && entry.stored.dtype != Dtype::E4M3 {
                let found = entry.stored.dtype.name;
                return Err(entry.stored.error(format!("{found} weights cannot be converted")));
            } else if is_picked_by(skip) {
                Some("skipped")
            } else if let Some(role) = Role::of(module, shape) {
                Some(role.name())
            } else if vocabulary == Some(rows as u64) && rows / TABLE_ASPECT > cols {
                Some(Role::Embedding.name())
            } else if is_always_wide(checkpoint, module) {
                Some("no FP8 form in transformers")
            } else if is_fp8 || is_picked_by(&listed) {
                Some("left unquantized by the source")
            } else {
                (!entry.stored.dtype.is_wide_float() || entry.bytes() == 0).then_some("not floats")
            };
            match reason {
                Some(reason) => _ = choice.kept.insert(module, reason),
                None => _ = choice.quantized.insert(module),
            }
        }
        if !is_fp8 {
            choice.keep_what_loaders_would_skip();
        }
        let is_idle = |skip: &&Pattern| !choice.kept.keys().any(|module| skip.matches(module));
        if let Some(idle) = skip.iter().find(is_idle) {
            let pattern = quoted(&idle.to_string());
            return Err(Error::new(&checkpoint.folder, format!("{pattern} matches no layer")));
        }
        Ok(choice)
    }

    /// Besides matching loosely, transformers fuses a layer's experts, so they go one way together.
    fn keep_what_loaders_would_skip(&mut self) {
        let experts = Vec::from_iter(self.kept.keys().copied().filter_map(experts_of));
        self.kept.extend(experts.into_iter().map(|experts| (experts, "stack of experts")));
        let is_listed = |module: &&str| ends_of(module).any(|end| self.kept.contains_key(end));
        for module in Vec::from_iter(self.quantized.iter().copied().filter(is_listed)) {
            self.quantized.remove(module);
            self.kept.insert(module, "skipped with another layer");
        }
    }

    pub fn quantization_config(&self, tables: &[String]) -> Value {
        let is_free = |head: &&str| !self.quantized.iter().any(|module| module.ends_with(head));
        let skipped = self.kept.keys().copied().chain(TIED_HEADS.into_iter().filter(is_free));
        let mut config = json!({
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": BTreeSet::from_iter(skipped),
        });
        if !tables.is_empty() {
            config["modules_to_convert"] = tables.into();
        }
        config
    }
}
