//! The weights that a checkpoint's headers list.

use std::collections::BTreeMap;

use ferrogemm::DType;
use ferrogemm_checkpoint::{Checkpoint, Entry, Role};

use super::config::{Config, float_named};
use super::experts::DOWNS;
use super::matrix::{Matrix, Model, Module, usual_kind};
use crate::Result;

/// Their layers of these names keep weights as `[K, N]`.
const WITH_CONV1D: &str = "gpt2 imagegpt openai-gpt";
const CONV1D: [&str; 4] = ["c_attn", "c_fc", "c_proj", "q_attn"];
const ROUTING_BIASES: [&str; 3] = ["e_score_correction_bias", "expert_bias", "router_bias"];

pub fn model(checkpoint: &Checkpoint, config: &Config) -> Result<Model> {
    let largest_plain = checkpoint.entries().filter(|entry| float_of(entry).is_some());
    let stored = largest_plain.max_by_key(|entry| entry.bytes()).and_then(float_of);
    let mut model = Model::new(config.float().or(stored).unwrap_or(DType::BF16));
    // Experts that are stored one by one, by the name of their stack.
    let mut stacks = BTreeMap::<String, Matrix>::new();
    for entry in checkpoint.entries() {
        let name = entry.name().strip_suffix(".weight").unwrap_or(entry.name());
        model.has_routing_bias |= ROUTING_BIASES.iter().any(|bias| name.ends_with(bias));
        let Some(matrix) = matrix(checkpoint, config, entry, model.float)? else { continue };
        let Some(stack) = without_expert(name) else {
            model.insert(name, matrix);
            continue;
        };
        let stack = stacks.entry(stack).or_insert(Matrix { experts: Some(0), ..matrix });
        if (Matrix { experts: None, ..*stack }) != matrix {
            return Err(problem(entry, "its shape or format is not that of the other experts"));
        }
        stack.experts = stack.experts.map(|count| count + 1);
    }
    model.modules.values_mut().for_each(orient_stacks);
    for (name, stack) in stacks {
        model.insert(&name, stack);
    }
    if model.modules.is_empty() {
        return Err("no tensor is the weight of a linear layer or an expert".into());
    }
    Ok(model)
}

/// `None` for a tensor that no product reads, and for unquantized embeddings, heads and routers.
fn matrix(
    checkpoint: &Checkpoint,
    config: &Config,
    entry: &Entry,
    float: DType,
) -> Result<Option<Matrix>> {
    let format = entry.format();
    let module = entry.name().strip_suffix(".weight");
    let name = module.unwrap_or(entry.name());
    let parts = || name.rsplit('.');
    let is_expert = parts().any(|part| part.ends_with("experts") || part.ends_with("moe"));
    let (experts, mut shape) = match entry.weight_shape()[..] {
        ref shape if shape.contains(&0) || name.ends_with("bias") => return Ok(None),
        _ if format.is_none() && float_of(entry).is_none() => return Ok(None),
        [experts, n, k] if is_expert => (Some(experts), [n, k]),
        [n, k] if module.is_some() || format.is_some() => match Role::of(name, [n, k]) {
            Some(role) if format.is_none() || role == Role::Embedding => return Ok(None),
            // A layer that predicts further tokens has a head inside it.
            None if format.is_none() && name.ends_with(".head") => return Ok(None),
            _ => (None, [n, k]),
        },
        [_, _] if parts().any(|part| part == "experts") => {
            return Err(problem(entry, "experts in this layout are not known"));
        }
        _ => return Ok(None),
    };
    let is_conv1d = config.is(WITH_CONV1D) && parts().take(1).any(|last| CONV1D.contains(&last));
    // Four-bit weights are always given out as `[N, K]`.
    let is_transposed = is_conv1d && entry.weight_shape() == entry.shape();
    if is_transposed {
        shape.reverse();
    }
    let mut biases = [".", "_"].into_iter().map(|joint| format!("{name}{joint}bias"));
    let bias = biases.find_map(|name| float_of(checkpoint.get(&name)?));
    Ok(Some(Matrix { kind: usual_kind(format, float), experts, shape, bias, is_transposed }))
}

fn float_of(entry: &Entry) -> Option<DType> {
    float_named(entry.dtype())
}

/// `mlp.experts.up_proj` for `mlp.experts.7.up_proj`.
fn without_expert(name: &str) -> Option<String> {
    let (block, rest) = name.rsplit_once("experts.")?;
    let (index, projection) = rest.split_once('.')?;
    index.parse::<u32>().is_ok().then(|| format!("{block}experts.{projection}"))
}

/// Gated stacks that are `[E, K, N]` show it, since only one way round do their sizes agree.
fn orient_stacks(module: &mut Module) {
    let down = DOWNS.iter().find_map(|name| module.get(*name));
    let (Some(gate_up), Some(&Matrix { shape: [inner, outer], experts: Some(_), .. })) =
        (module.get("gate_up_proj"), down)
    else {
        return;
    };
    if gate_up.shape == [outer, 2 * inner] {
        for stack in module.values_mut().filter(|matrix| matrix.experts.is_some()) {
            stack.shape.reverse();
            stack.is_transposed = true;
        }
    }
}

fn problem(entry: &Entry, what: &str) -> crate::Failure {
    let name = format!("{:?}", entry.name());
    format!("tensor {name:.200}: {what}. Give the weights' shapes").into()
}
