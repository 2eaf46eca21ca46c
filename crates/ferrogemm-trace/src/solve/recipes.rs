//! The Python program for each kind of definition that ferrogemm can compute.
//!
//! A program takes only numbers from its definition, never text.

use super::attention;
use super::program::{Program, Solved};
use super::signature::{
    Axes, E4M3, F32, FLOATS, HALVES, I32, INDICES, Parameter, SCALAR, bind, number_in_name,
    same_dtype,
};
use crate::schema::Definition;

pub fn program(definition: &Definition) -> Solved {
    let name = &definition.name;
    let is_fp8 = definition.inputs.first().is_some_and(|a| E4M3.contains(&a.dtype.name));
    match definition.op_type.as_str() {
        "gemm" if is_fp8 => fp8_gemm(definition),
        "gemm" => gemm(definition),
        "grouped_gemm" => grouped_gemm(definition),
        "moe" if name.starts_with("moe_fp8_block_scale_ds_routing") => deepseek_moe(definition),
        "moe" if name.starts_with("moe_fp8_block_scale_renorm") => softmax_moe(definition),
        "moe" => Err("the only MoE layers are moe_fp8_block_scale_{ds_routing,renorm}_*".into()),
        _ if definition.is_top_k_indexer() => indexer(definition),
        "gqa_ragged" | "mla_ragged" => attention::ragged(definition),
        "gqa_paged" => attention::paged(definition),
        "mla_paged" => attention::latent(definition),
        "dsa_paged" => attention::sparse(definition),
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

const EXPERTS: [Parameter; 6] = [
    Parameter("tokens", E4M3, "TH"),
    Parameter("token_scales", F32, "hT"),
    Parameter("up_gate", E4M3, "LJH"),
    Parameter("up_gate_scales", F32, "Ljh"),
    Parameter("down", E4M3, "LHI"),
    Parameter("down_scales", F32, "Lhi"),
];
const EXPERTS_CALL: &str = "experts = (up_gate, up_gate_scales), (down, down_scales)
    ferrogemm.moe((tokens, token_scales.T), ids, weights, *experts, up_first=True, out=out";

/// Checks the experts' sizes, and returns how many of them a token chooses.
fn moe_top_k(definition: &Definition, axes: &Axes, all_experts: char) -> Result<u64, String> {
    axes.require_blocks(&[('H', 'h'), ('I', 'i'), ('J', 'j')])?;
    let intermediate = axes.size('I')?;
    axes.require('J', |rows| rows == 2 * intermediate, "twice the intermediate size")?;
    axes.require(all_experts, |experts| experts <= 1024, "up to 1,024 experts")?;
    match number_in_name(definition, "topk")? {
        top_k @ 1..=32 => Ok(top_k),
        top_k => Err(format!("a token chooses {top_k} experts, where ferrogemm takes 1 to 32")),
    }
}

fn deepseek_moe(definition: &Definition) -> Solved {
    let routing = [Parameter("logits", FLOATS, "TE"), Parameter("bias", FLOATS, "E")];
    let rest = [
        Parameter("first_expert", INDICES, SCALAR),
        Parameter("scale", FLOATS, SCALAR),
        Parameter("out", FLOATS, "TH"),
    ];
    let parameters = [&routing[..], &EXPERTS, &rest].concat();
    let axes = bind(definition, &parameters, 1)?;
    let (top_k, experts) = (moe_top_k(definition, &axes, 'E')?, axes.size('E')?);
    let (groups, kept) = (number_in_name(definition, "ng")?, number_in_name(definition, "kg")?);
    if !(1..=32).contains(&groups) || !(1..=groups).contains(&kept) || experts % groups != 0 {
        return Err(format!("cannot keep {kept} of {groups} groups of {experts} experts"));
    }
    let body = format!(
        "choice = dict(bias=bias, groups={groups}, kept_groups={kept}, scale=scale)
        ids, weights = ferrogemm.route(logits, {top_k}, \"sigmoid\", **choice)
        share = dict(first_expert=first_expert, total_experts={experts})
        {EXPERTS_CALL}, **share)"
    );
    Ok(Program::new("DeepSeek's routing, then a block-FP8 MoE layer.", &parameters, &body))
}

fn softmax_moe(definition: &Definition) -> Solved {
    let (logits, out) = (Parameter("logits", FLOATS, "TL"), Parameter("out", FLOATS, "TH"));
    let parameters = [&[logits][..], &EXPERTS, &[out]].concat();
    let top_k = moe_top_k(definition, &bind(definition, &parameters, 1)?, 'L')?;
    let body = format!("ids, weights = ferrogemm.route(logits, {top_k})\n{EXPERTS_CALL})");
    Ok(Program::new("Softmax routing, then a block-FP8 MoE layer.", &parameters, &body))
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
