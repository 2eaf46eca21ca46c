//! The layers that one device holds of the model in a folder, or of that in a `config.json`.

use std::path::Path;

use ferrogemm::Format;
use ferrogemm::internals::{DeltaNetLayer, IndexerLayer, NormLayer, PrenormLayer, ProductKind};
use ferrogemm_checkpoint::{Checkpoint, declared_formats};

use super::config::Config;
use super::layer::Layer;
use super::matrix::{Model, has_four_bits, in_16_bits, usual_kind};
use super::projections::{Parallelism, Projections, share};
use super::{architecture, attention, experts, tensors};
use crate::{Failure, Result};

/// Without `ops`, the checkpoint's formats choose. Layers may repeat.
pub fn layers(path: &Path, ops: &[ProductKind], parallelism: Parallelism) -> Result<Vec<Layer>> {
    let at_path = |error| Failure::from(format!("{}: {error}", path.display()));
    let is_folder = path.is_dir();
    let file = if is_folder { &path.join("config.json") } else { path };
    let has_tensors = is_folder && has_tensors(path).map_err(at_path)?;
    let config = match has_tensors && !file.exists() {
        true => &Config::default(),
        false => &Config::read(file).map_err(at_path)?,
    };
    let model = if has_tensors {
        let advice = "To go by the config alone, name config.json itself";
        let checkpoint = Checkpoint::open(path).map_err(|error| format!("{error}. {advice}"))?;
        tensors::model(&checkpoint, config)
    } else {
        architecture::model(config)
    };
    let model = model.map_err(at_path)?;
    let models = match ops {
        [] if has_tensors => vec![model],
        [] => in_declared_formats(&model, config, file.parent().unwrap_or(file))?,
        ops => ops.iter().map(|&op| model.with_kinds(|_| op)).collect(),
    };
    let mut layers = Vec::new();
    for model in &models {
        layers.extend(of_device(config, model, parallelism).map_err(at_path)?);
    }
    Ok(layers)
}

fn has_tensors(folder: &Path) -> Result<bool> {
    let mut files = folder.read_dir()?.flatten().map(|file| file.path());
    Ok(files.any(|file| file.extension().is_some_and(|extension| extension == "safetensors")))
}

/// Only tensors tell for sure which layer has which format, so each gets all that it may have.
fn in_declared_formats(model: &Model, config: &Config, folder: &Path) -> Result<Vec<Model>> {
    let declared = declared_formats(folder, &config.0, in_16_bits(model.float))
        .map_err(|error| format!("{error}. To go on regardless, give --op"))?;
    let mut of_experts =
        Vec::from_iter(declared.iter().copied().filter(|&format| has_four_bits(format)).map(Some));
    let mut of_others = Vec::from_iter(declared.iter().copied().map(Some));
    // Those who quantize to four bits start with the experts, and leave many other layers alone.
    if config.is("gpt_oss") && declared == [Format::MXFP4] {
        of_others.clear();
    }
    if !of_experts.is_empty() || of_others.is_empty() {
        of_others.push(None);
    }
    if of_experts.is_empty() {
        of_experts = match config.text(&["expert_dtype"]) {
            Some("fp4") if !declared.is_empty() => vec![Some(Format::MXFP4)],
            _ if declared.is_empty() => vec![None],
            _ => declared.into_iter().map(Some).collect(),
        };
    }
    let pairs =
        of_experts.iter().flat_map(|&routed| of_others.iter().map(move |&other| [routed, other]));
    let in_formats = |[routed, other]: [Option<Format>; 2]| {
        model.with_kinds(|matrix| usual_kind(matrix.experts.map_or(other, |_| routed), model.float))
    };
    Ok(pairs.map(in_formats).collect())
}

fn of_device(config: &Config, model: &Model, parallelism: Parallelism) -> Result<Vec<Layer>> {
    if let Some(heads) = config.optional(&["num_attention_heads"])? {
        share(heads, "the number of attention heads", parallelism.tensor, "--tp")?;
    }
    let heads = &architecture::heads_of_all_layers(config);
    let (mut layers, mut has_experts) = (Vec::new(), false);
    for (name, module) in &model.modules {
        layers.extend(
            Projections { config, heads, name, module, float: model.float }.layers(parallelism)?,
        );
        if module.values().any(|matrix| matrix.experts.is_some()) {
            layers.extend(experts::layers(config, model, name, parallelism)?);
            has_experts = true;
        }
    }
    if parallelism.expert > 1 && !has_experts {
        return Err("--ep needs a model with experts".into());
    }
    if let Some(heads) = config.optional(&["index_n_heads"])?
        && !config.is(architecture::MINIMAX_M3)
    {
        let head_size = config.size(&["index_head_dim"])?;
        layers.push(Layer::Indexer(IndexerLayer { heads, head_size }));
    }
    layers.extend(
        attention::layers(config, in_16_bits(model.float))?.into_iter().map(Layer::Attention),
    );
    if let Some(size) = config.optional(&["linear_key_head_dim"])?
        && DeltaNetLayer::takes([size, config.size(&["linear_value_head_dim"])?])
    {
        layers.push(Layer::DeltaNet(DeltaNetLayer { size, float: model.float }));
    }
    if ["rms_norm_eps", "norm_eps", "layer_norm_epsilon"]
        .iter()
        .any(|name| config.get(name).is_some())
    {
        let mut widths = Vec::from_iter(heads.iter().flatten().map(|heads| heads.size));
        for name in ["hidden_size", "q_lora_rank", "kv_lora_rank"] {
            widths.extend(config.optional(&[name])?);
        }
        layers.extend(
            widths.into_iter().map(|width| Layer::Norm(NormLayer { width, float: model.float })),
        );
    }
    if let Some(streams) = config.optional(&["hc_mult"])? {
        let k = streams * config.size(&["hidden_size"])?;
        // Each block weighs the streams on the way in and out, and mixes them. The head only weighs.
        for n in [streams * (streams + 2), streams] {
            layers.push(Layer::Prenorm(PrenormLayer { shape: [n, k] }));
        }
    }
    Ok(layers)
}
