//! The Python program for each kind of definition that ferrogemm can compute.
//!
//! A program takes only numbers from its definition, never text.

use super::program::{Program, Solved};
use super::signature::{
    Axes, E4M3, F32, FLOATS, HALVES, I32, INDICES, Parameter, bind, same_dtype,
};
use super::{attention, delta_net, moe};
use crate::schema::Definition;

pub fn program(definition: &Definition) -> Solved {
    let is_fp8 = definition.inputs.first().is_some_and(|a| E4M3.contains(&a.dtype.name));
    match definition.op_type.as_str() {
        "gemm" if is_fp8 => fp8_gemm(definition),
        "gemm" => gemm(definition),
        "grouped_gemm" => grouped_gemm(definition),
        "moe" => moe::program(definition),
        _ if definition.is_top_k_indexer() => indexer(definition),
        "gqa_ragged" | "mla_ragged" => attention::ragged(definition),
        "gqa_paged" => attention::paged(definition),
        "mla_paged" => attention::latent(definition),
        "dsa_paged" => attention::sparse(definition),
        "rmsnorm" => rms_norm(definition),
        "rope" => rope(definition),
        "sampling" => sampling(definition),
        "gdn" => delta_net::program(definition),
        other => Err(format!("ferrogemm has no operation of the type {other}")),
    }
}

/// With one axis for both, nothing says whether the weights are transposed.
fn distinct_n_and_k(axes: &Axes) -> Result<(), String> {
    let reason = || "one axis serves as both N and K, so the weights' layout is unknown".into();
    (axes.name('N') != axes.name('K')).then_some(()).ok_or_else(reason)
}

fn gemm(definition: &Definition) -> Solved {
    let axis = |input: usize, axis| definition.inputs.get(input)?.shape.as_ref()?.get(axis);
    let (layout, b) = if axis(0, 1) == axis(1, 0) { ("KN", "b") } else { ("NK", "b.T") };
    let parameters = [
        Parameter("a", HALVES, "MK"),
        Parameter("b", HALVES, layout),
        Parameter("out", FLOATS, "MN"),
    ];
    distinct_n_and_k(&bind(definition, &parameters, 1)?)?;
    same_dtype(definition.inputs.iter())?;
    let body = format!("ferrogemm.gemm(a, {b}, out=out)");
    Ok(Program::new("A 16-bit GEMM that sums in FP32.", &parameters, &body))
}

fn fp8_gemm(definition: &Definition) -> Solved {
    let parameters = [
        Parameter("a", E4M3, "MK"),
        Parameter("a_scales", F32, "Mk"),
        Parameter("b", E4M3, "NK"),
        Parameter("b_scales", F32, "nk"),
        Parameter("out", FLOATS, "MN"),
    ];
    let axes = bind(definition, &parameters, 1)?;
    distinct_n_and_k(&axes)?;
    axes.require_blocks(&[('N', 'n'), ('K', 'k')])?;
    let body = "ferrogemm.gemm((a, a_scales), (b.T, b_scales.T), out=out)";
    Ok(Program::new("An FP8 GEMM with 1x128 by 128x128 scales.", &parameters, body))
}

fn grouped_gemm(definition: &Definition) -> Solved {
    let parameters = [
        Parameter("a", E4M3, "MK"),
        Parameter("a_scales", F32, "Mk"),
        Parameter("b", E4M3, "GNK"),
        Parameter("b_scales", F32, "Gnk"),
        Parameter("offsets", I32, "O"),
        Parameter("out", FLOATS, "MN"),
    ];
    let axes = bind(definition, &parameters, 1)?;
    distinct_n_and_k(&axes)?;
    axes.require_blocks(&[('N', 'n'), ('K', 'k')])?;
    let groups = axes.size('G')?;
    axes.require('O', |offsets| offsets == groups + 1, "one more offset than groups")?;
    let body =
        "ferrogemm.grouped_gemm((a, a_scales), (b.mT, b_scales.mT), offsets=offsets, out=out)";
    Ok(Program::new("An FP8 GEMM with one matrix for each group of rows.", &parameters, body))
}

fn indexer(definition: &Definition) -> Solved {
    let parameters = [
        Parameter("q", E4M3, "BHD"),
        Parameter("cache", &["int8"], "PSOW"),
        Parameter("weights", F32, "BH"),
        Parameter("lengths", I32, "B"),
        Parameter("block_table", I32, "BL"),
        Parameter("out", I32, "BK"),
    ];
    let axes = bind(definition, &parameters, 1)?;
    axes.require('H', |heads| (1..=128).contains(&heads), "1 to 128 heads")?;
    axes.require('D', |size| [32, 64, 128].contains(&size), "32, 64 or 128")?;
    axes.require('O', |heads| heads == 1, "one head of keys")?;
    let head_size = axes.size('D')?;
    axes.require('W', |bytes| bytes == head_size + 4, "four bytes of scale for each key")?;
    let body = "keys = ferrogemm.PagedKeys(cache.view(torch.uint8), block_table, lengths)
        ferrogemm.indexer_topk(q[:, None], weights, keys, out.shape[1], physical=True, out=out)";
    let description = "Paged logits and their top k, listed in the order of the sequence.";
    Ok(Program::new(description, &parameters, body))
}

fn rms_norm(definition: &Definition) -> Solved {
    let adds = definition.name.starts_with("fused_add_rmsnorm");
    if !adds && !definition.name.starts_with("rmsnorm") {
        return Err("the only norms are rmsnorm_* and fused_add_rmsnorm_*".into());
    }
    let mut parameters = vec![Parameter("x", FLOATS, "BH")];
    parameters.extend(adds.then_some(Parameter("residual", FLOATS, "BH")));
    parameters.extend([Parameter("weight", FLOATS, "H"), Parameter("out", FLOATS, "BH")]);
    bind(definition, &parameters, 1)?;
    same_dtype(definition.tensors().filter(|tensor| tensor.shape == definition.outputs[0].shape))?;
    let outputs =
        if adds { "residual=residual, out=(out, torch.empty_like(x))" } else { "out=out" };
    let body = format!("ferrogemm.rms_norm(x, weight, {:e}, {outputs})", epsilon(definition)?);
    Ok(Program::new("RMSNorm in one launch.", &parameters, &body))
}

/// It stands only in the reference.
fn epsilon(definition: &Definition) -> Result<f64, String> {
    let mut assigned = definition.reference.text.lines().filter_map(|line| {
        let (name, value) = line.split('#').next()?.split_once('=')?;
        name.trim().eq_ignore_ascii_case("eps").then(|| value.trim().parse::<f64>())
    });
    match (assigned.next(), assigned.next()) {
        (Some(Ok(eps)), None) if (0.0..=1.0).contains(&eps) => Ok(eps),
        _ => Err("the reference must have one line such as EPS = 1e-6".into()),
    }
}

fn rope(definition: &Definition) -> Solved {
    if !definition.name.starts_with("rope_with_cos_sin_cache_neox_style") {
        return Err("the only RoPE is rope_with_cos_sin_cache_neox_style_*".into());
    }
    let parameters = [
        Parameter("q", FLOATS, "THD"),
        Parameter("k", FLOATS, "TGD"),
        Parameter("table", FLOATS, "PR"),
        Parameter("positions", INDICES, "T"),
        Parameter("q_out", FLOATS, "THD"),
        Parameter("k_out", FLOATS, "TGD"),
    ];
    let axes = bind(definition, &parameters, 2)?;
    same_dtype(definition.inputs[..2].iter().chain(&definition.outputs))?;
    let head_size = axes.size('D')?;
    let fits = |size: u64| size.is_multiple_of(2) && (1..=head_size).contains(&size);
    axes.require('R', fits, "an even part of the head")?;
    let body = "ferrogemm.rope(q, k, table, positions, out=(q_out, k_out))";
    Ok(Program::new("RoPE of queries and keys in one launch.", &parameters, body))
}

fn sampling(definition: &Definition) -> Solved {
    let (top_k, top_p) = (Parameter("top_k", INDICES, "B"), Parameter("top_p", F32, "B"));
    let filters = match definition.name.split_once("_sampling_from_probs") {
        Some(("top_k", _)) => &[top_k][..],
        Some(("top_p", _)) => &[top_p],
        Some(("top_k_top_p", _)) => &[top_k, top_p],
        _ => {
            return Err(
                "the only samplers are {top_k,top_p,top_k_top_p}_sampling_from_probs_*".into()
            );
        }
    };
    let (probs, out) = (Parameter("probs", FLOATS, "BV"), Parameter("out", INDICES, "B"));
    let parameters = [&[probs], filters, &[out]].concat();
    bind(definition, &parameters, 1)?;
    let options: String =
        filters.iter().map(|Parameter(name, ..)| format!("{name}={name}, ")).collect();
    let body = format!(
        "state = torch.randint(2**62, (len(probs), 2), device=probs.device)
        ferrogemm.sample(probs, state, {options}probabilities=True, out=out)"
    );
    Ok(Program::new("An exact draw, with seeds from torch's generator.", &parameters, &body))
}
