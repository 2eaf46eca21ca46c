//! Which weights a conversion quantizes, and why it leaves the others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ferrogemm::Format;

use super::layer::{Bias, Layer};
use super::stacks::{Experts, Family};
use crate::checkpoint::CONFIG_FILE;
use crate::error::{At, quoted};
use crate::pattern::SkipList;
use crate::written::{self, experts_of};
use crate::{Checkpoint, Entry, Error, Pattern, Result, Role, json, stored};

/// transformers makes no FP8 layers of these, and on a GPU would take the values without scales.
const ALWAYS_WIDE: [&str; 4] =
    [".DenseReluDense.wo", ".compressor.wgate", ".compressor.wkv", ".indexer.weights_proj"];
/// GPT-2's layers, whose weights are `[K, N]`.
const CONV1D: [&str; 4] = [".c_attn", ".c_fc", ".c_proj", ".q_attn"];
/// A vocabulary is this many times longer than it is wide, and no other layer is.
const TABLE_ASPECT: usize = 8;

pub(super) const UNFIT: &str = "K does not divide into the format's groups";
pub(super) const UNKNOWN_STACK: &str = "stack of experts in an unknown layout";
const SKIPPED: &str = "skipped";
const WIDE_IN_SOURCE: &str = "left unquantized by the source";
const WITH_ANOTHER: &str = "skipped with another layer";

pub(super) struct Choice<'a> {
    /// The weights of the result, by the name of the entry that they come from.
    pub layers: BTreeMap<&'a str, Vec<Layer>>,
    /// Likewise for stacks of biases that are split.
    pub biases: BTreeMap<&'a str, Vec<Bias>>,
    /// The other modules that have matrices, and why.
    pub kept: BTreeMap<String, &'static str>,
    pub has_conv1d: bool,
    /// At least so many tensors come from splitting the stacks of each file.
    split: BTreeMap<&'a Path, usize>,
}

/// What decides for each weight.
struct Rules<'a> {
    checkpoint: &'a Checkpoint,
    format: Format,
    skip: &'a [Pattern],
    /// The skip list of a source that has no quantized weights yet.
    listed: SkipList<'a>,
    is_source_quantized: bool,
    /// Whether stacks stay wide where the result would need the patch.
    spares_stacks: bool,
    vocabulary: Option<u64>,
    has_conv1d: bool,
}

/// The module of a weight matrix, and its shape.
fn matrix(entry: &Entry) -> Option<(&str, [usize; 2])> {
    Some((entry.name().strip_suffix(".weight")?, entry.weight_shape().try_into().ok()?))
}

impl<'a> Choice<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        format: Format,
        skip: &[Pattern],
        family: Family,
        spares_stacks: bool,
    ) -> Result<Self> {
        let rules = Rules { spares_stacks, ..Rules::new(checkpoint, format, skip)? };
        let (layers, biases, kept, split) = Default::default();
        let mut choice = Self { layers, biases, kept, has_conv1d: rules.has_conv1d, split };
        let (mut stacked, mut aliases) = (BTreeSet::new(), Vec::new());
        for experts in checkpoint.entries().filter_map(|it| Experts::find(checkpoint, it, family)) {
            stacked.extend(experts.stacks.map(Entry::name));
            aliases.extend(experts.aliases());
            choice.add_experts(&experts, &rules, family)?;
        }
        let has_only_experts =
            format == Format::MXFP4 && family == Family::GptOss && !choice.layers.is_empty();
        for entry in checkpoint.entries().filter(|entry| !stacked.contains(entry.name())) {
            let (module, reason) = match matrix(entry) {
                Some((module, shape)) => {
                    let reason = rules.reason_to_keep(entry, module, shape)?;
                    (
                        module,
                        reason.or(has_only_experts.then_some("gpt-oss has only experts in MXFP4")),
                    )
                }
                None if entry.scales().is_some() && format == Format::FP8_BLOCK => {
                    (entry.name(), None)
                }
                None if entry.format().is_some() => {
                    (entry.name(), Some("neither a linear layer nor known experts"))
                }
                None => match experts_module(entry) {
                    Some(module) => (module, Some(UNKNOWN_STACK)),
                    None => continue,
                },
            };
            match reason {
                Some(reason) => choice.keep(entry, module, reason)?,
                None => _ = choice.layers.insert(entry.name(), vec![Layer::whole(entry, format)]),
            }
        }
        if !rules.is_source_quantized {
            choice.keep_what_loaders_would_skip(format);
        }
        let names = || choice.kept.keys().chain(&aliases);
        if let Some(idle) = skip.iter().find(|skip| !names().any(|name| skip.matches(name))) {
            let pattern = quoted(&idle.to_string());
            return Err(Error::new(&checkpoint.folder, format!("{pattern} matches no layer")));
        }
        Ok(choice)
    }

    fn add_experts(&mut self, experts: &Experts<'a>, rules: &Rules, family: Family) -> Result<()> {
        let (format, stacks, aliases) = (rules.format, experts.stacks, experts.aliases());
        let is_fp8 = stacks.iter().all(|stack| stack.scales().is_some());
        let reason = if aliases.iter().any(|name| picks(rules.skip, name)) {
            SKIPPED
        } else if is_fp8 && format == Format::FP8_BLOCK {
            self.layers
                .extend(stacks.map(|stack| (stack.name(), vec![Layer::whole(stack, format)])));
            return Ok(());
        } else if stacks.iter().all(|stack| stack.format().is_none())
            && (rules.is_source_quantized || aliases.iter().any(|name| rules.listed.matches(name)))
        {
            WIDE_IN_SOURCE
        } else if rules.spares_stacks && family != Family::GptOss && !experts.split_plainly() {
            "stack of experts, which takes --format"
        } else if family == Family::GptOss && format == Format::FP8_BLOCK {
            "gpt-oss's experts, which no tool reads in block FP8. Try mxfp4"
        } else if experts.depths().iter().any(|&depth| written::fitted(format, depth).is_none()) {
            UNFIT
        } else {
            if !experts.stay_stacked(format) {
                self.count_split(experts)?;
                self.biases.extend(experts.split_biases().map(|(entry, all)| (entry.name(), all)));
            }
            self.layers.extend(stacks.map(Entry::name).into_iter().zip(experts.layers(format)));
            return Ok(());
        };
        // A default conversion lists all of Granite's as `experts`.
        let general = experts_module(stacks[0]).filter(|_| rules.spares_stacks);
        let module = general.unwrap_or(&experts.module);
        stacks.into_iter().try_for_each(|stack| self.keep(stack, module, reason))
    }

    /// A small file could otherwise have millions of layers planned before any is refused.
    fn count_split(&mut self, experts: &Experts<'a>) -> Result<()> {
        // A gate and an up, or a down, each with its scales.
        for (stack, each) in experts.stacks.into_iter().zip([4, 2]) {
            let tensors = self.split.entry(stack.path()).or_default();
            *tensors += each * experts.count;
            stored::check_count(stack.path(), *tensors)?;
        }
        Ok(())
    }

    /// A quantized weight cannot stay as it is, since the new config would not describe it.
    fn keep(&mut self, entry: &Entry, module: &str, reason: &'static str) -> Result<()> {
        let own = entry
            .format()
            .map(|own| if entry.scales().is_some() { "FP8".into() } else { own.to_string() });
        let problem = match (own, reason) {
            (Some(own), SKIPPED) => format!("it is {own} already, so it cannot be skipped"),
            (Some(own), _) => format!("it is {own} already, and cannot be converted: {reason}"),
            (None, _) => {
                self.kept.insert(module.into(), reason);
                return Ok(());
            }
        };
        Err(entry.stored.error(problem))
    }

    /// Loaders fuse a layer's experts, so they go one way together. In the FP8 layouts,
    /// transformers also skips every module whose name starts or ends with an entry of the list.
    fn keep_what_loaders_would_skip(&mut self, format: Format) {
        let experts = BTreeSet::from_iter(
            self.kept.keys().filter_map(|name| experts_of(name).map(String::from)),
        );
        for module in experts {
            self.kept.entry(module).or_insert("experts of a layer");
        }
        let is_loose = [Format::FP8_BLOCK, Format::MXFP8].contains(&format);
        let lengths = BTreeSet::from_iter(self.kept.keys().map(String::len).filter(|_| is_loose));
        let is_listed = |module: &str| {
            let ends = (lengths.range(..module.len()))
                .flat_map(|&length| [module.get(..length), module.get(module.len() - length..)]);
            ends.chain([experts_of(module)]).flatten().any(|end| self.kept.contains_key(end))
        };
        let is_linear =
            |layers: &[Layer]| matches!(layers, [layer] if layer.weight.shape.len() == 2);
        let linear = self.layers.iter().filter(|(_, layers)| is_linear(layers));
        let modules = linear.filter_map(|(&name, _)| Some((name, name.strip_suffix(".weight")?)));
        for (name, module) in Vec::from_iter(modules.filter(|(_, module)| is_listed(module))) {
            self.layers.remove(name);
            self.kept.insert(module.into(), WITH_ANOTHER);
        }
    }
}

fn picks(patterns: &[Pattern], module: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(module))
}

/// What loaders call the module of a stack, as far as its name alone tells.
fn experts_module(entry: &Entry) -> Option<&str> {
    let is_renamed = ["_moe.", ".moe."].iter().any(|part| entry.name().contains(part));
    let module = experts_of(entry.name()).or(is_renamed.then_some("experts"));
    module.filter(|_| entry.shape().len() == 3)
}

impl<'a> Rules<'a> {
    fn new(checkpoint: &'a Checkpoint, format: Format, skip: &'a [Pattern]) -> Result<Self> {
        let is_source_quantized = checkpoint.entries().any(|entry| entry.format().is_some());
        let listed = if is_source_quantized { &[][..] } else { &checkpoint.scheme.skipped };
        let listed = SkipList::new(listed).at(&checkpoint.folder.join(CONFIG_FILE))?;
        let vocabulary = (checkpoint.config.as_ref())
            .and_then(|config| json::model_field(config, "vocab_size")?.as_u64());
        let has_conv1d = (checkpoint.entries().filter_map(matrix))
            .any(|(module, [rows, cols])| module.ends_with(CONV1D[0]) && cols == 3 * rows);
        Ok(Self {
            checkpoint,
            format,
            skip,
            listed,
            is_source_quantized,
            spares_stacks: false,
            vocabulary,
            has_conv1d,
        })
    }

    fn reason_to_keep(
        &self,
        entry: &Entry,
        module: &str,
        shape @ [rows, cols]: [usize; 2],
    ) -> Result<Option<&'static str>> {
        let (dtype, is_fp8) = (entry.stored.dtype, self.format == Format::FP8_BLOCK);
        let is_table = self.checkpoint.scheme.is_table(entry.name());
        Ok(if entry.format().is_none() && dtype.size == 1 && !(is_table && is_fp8) {
            return Err(entry.stored.error(format!("{} weights cannot be converted", dtype.name)));
        } else if picks(self.skip, module) {
            Some(SKIPPED)
        } else if entry.format().is_some() {
            self.obstacle(module, cols)
        } else if let Some(role) = Role::of(module, shape) {
            Some(role.name())
        } else if self.vocabulary == Some(rows as u64) && rows / TABLE_ASPECT > cols {
            Some(Role::Embedding.name())
        } else if self.is_always_wide(module) {
            Some(if is_fp8 {
                "no FP8 form in transformers"
            } else {
                "no quantized form in transformers"
            })
        } else if self.is_source_quantized || self.listed.matches(module) {
            Some(WIDE_IN_SOURCE)
        } else if !dtype.is_wide_float() || entry.bytes() == 0 {
            Some("not floats")
        } else {
            self.obstacle(module, cols)
        })
    }

    fn obstacle(&self, module: &str, cols: usize) -> Option<&'static str> {
        let is_conv1d = self.has_conv1d && CONV1D.iter().any(|end| module.ends_with(end));
        if is_conv1d && self.format != Format::FP8_BLOCK {
            Some("Conv1D, which only has a layout in block FP8")
        } else {
            written::fitted(self.format, cols).is_none().then_some(UNFIT)
        }
    }

    fn is_always_wide(&self, module: &str) -> bool {
        // torch's MultiheadAttention reads the weight of its output layer itself.
        let has_input = |parent| self.checkpoint.get(&format!("{parent}in_proj_weight")).is_some();
        module.strip_suffix("out_proj").is_some_and(has_input)
            || ALWAYS_WIDE.iter().any(|end| module.ends_with(end))
    }
}
