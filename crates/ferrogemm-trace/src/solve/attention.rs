//! The programs for attention: ragged, paged, latent and sparse.

use ferrogemm::internals::AttentionLayer;

use super::program::{Program, Solved};
use super::signature::{
    Axes, F32, FLOATS, HALVES, INDICES, Parameter, SCALAR, bind, number_in_name, same_dtype,
};
use crate::schema::Definition;

const QUERY: Parameter = Parameter("q", HALVES, "QHD");
const QUERY_OFFSETS: Parameter = Parameter("query_offsets", INDICES, "B");
const LATENT_INPUTS: [Parameter; 4] = [
    Parameter("q", HALVES, "QHV"),
    Parameter("q_rope", HALVES, "QHR"),
    Parameter("cache", HALVES, "PSV"),
    Parameter("cache_rope", HALVES, "PSR"),
];
/// What follows the tensors of every form.
const SCALE_AND_OUTPUTS: [Parameter; 3] = [
    Parameter("scale", FLOATS, SCALAR),
    Parameter("out", HALVES, "QHV"),
    Parameter("lse", F32, "QH"),
];

const RESULTS: &str = "results = dict(return_lse=True, lse_base2=True, out=(out, lse))";
const ROPE: &str = "rope = dict(query_rope=q_rope, cache_rope=cache_rope)";

pub fn ragged(definition: &Definition) -> Solved {
    if !definition.name.contains("prefill_causal") {
        return Err("the only ragged attention is *prefill_causal*".into());
    }
    let floats = [QUERY, Parameter("k", HALVES, "KGD"), Parameter("v", HALVES, "KGV")];
    let offsets = [QUERY_OFFSETS, Parameter("key_offsets", INDICES, "B")];
    let (parameters, axes) = bind_attention(definition, &floats, &offsets)?;
    require_heads(&axes)?;
    let body = "batch = dict(query_offsets=query_offsets, key_offsets=key_offsets, enable_gqa=True)
        scores = dict(scale=scale, is_causal=True, alignment=\"bottom_right\", lse_base2=True)
        ferrogemm.attention(q, k, v, **batch, **scores, return_lse=True, out=(out, lse))";
    Ok(Program::new("Fused causal attention over a ragged batch.", &parameters, body))
}

pub fn paged(definition: &Definition) -> Solved {
    let floats = [QUERY, Parameter("keys", HALVES, "PSGD"), Parameter("values", HALVES, "PSGV")];
    let (parameters, axes, batch) = bind_paged(definition, &floats)?;
    require_heads(&axes)?;
    // Nothing else tells the axis of a page's slots from that of its heads.
    let page_size = number_in_name(definition, "ps")?;
    axes.require('S', |slots| slots == page_size, "the page size of the name")?;
    let body = format!(
        "{batch}\n{RESULTS}
        ferrogemm.paged_attention(q, keys, values, **batch, scale=scale, **results)"
    );
    Ok(Program::new("Causal attention over a paged cache.", &parameters, &body))
}

pub fn latent(definition: &Definition) -> Solved {
    let (parameters, axes, batch) = bind_paged(definition, &LATENT_INPUTS)?;
    require_latent_sizes(&axes)?;
    let body = format!(
        "{batch}\n{ROPE}\n{RESULTS}
        ferrogemm.mla_attention(q, cache, **batch, **rope, scale=scale, **results)"
    );
    Ok(Program::new("Causal latent attention over a paged cache.", &parameters, &body))
}

pub fn sparse(definition: &Definition) -> Solved {
    if !definition.name.starts_with("dsa_sparse_attention") {
        return Err("the only sparse kinds are dsa_{sparse_attention,topk_indexer}_*".into());
    }
    let indices = [Parameter("indices", INDICES, "QK")];
    let (parameters, axes) = bind_attention(definition, &LATENT_INPUTS, &indices)?;
    require_latent_sizes(&axes)?;
    let body = format!(
        "{ROPE}\n{RESULTS}
        ferrogemm.sparse_attention(q, cache, indices, **rope, scale=scale, **results)"
    );
    Ok(Program::new("Latent attention over each token's chosen keys.", &parameters, &body))
}

fn bind_attention<'a>(
    definition: &'a Definition,
    floats: &[Parameter],
    indices: &[Parameter],
) -> Result<(Vec<Parameter>, Axes<'a>), String> {
    let parameters = [floats, indices, &SCALE_AND_OUTPUTS].concat();
    let axes = bind(definition, &parameters, 2)?;
    same_dtype(definition.tensors().take(floats.len()).chain(&definition.outputs[..1]))?;
    Ok((parameters, axes))
}

/// For `floats` that a CSR page table follows. Also gives the lines that make the keywords `batch`.
fn bind_paged<'a>(
    definition: &'a Definition,
    floats: &[Parameter],
) -> Result<(Vec<Parameter>, Axes<'a>, String), String> {
    let is_prefill = definition.name.contains("prefill_causal");
    if !is_prefill && !definition.name.contains("decode") {
        return Err("the only paged attention is *decode* and *prefill_causal*".into());
    }
    let mut indices = Vec::from_iter(is_prefill.then_some(QUERY_OFFSETS));
    indices.extend([Parameter("page_offsets", INDICES, "B"), Parameter("pages", INDICES, "N")]);
    let has_lengths = definition.inputs.len() > floats.len() + indices.len() + 1;
    indices.extend(has_lengths.then_some(Parameter("last_lengths", INDICES, "L")));
    let (parameters, axes) = bind_attention(definition, floats, &indices)?;
    let lengths = if !has_lengths {
        axes.require('S', |slots| slots == 1, "1 without the lengths of last pages")?;
        ""
    } else if axes.name('L') == axes.name('B') {
        // Some public definitions size them as the offsets, and never read the last.
        ", last_lengths[:-1]"
    } else {
        ", last_lengths"
    };
    let offsets = if is_prefill { ", query_offsets=query_offsets" } else { "" };
    let batch = format!(
        "table = ferrogemm.PageTable.csr(page_offsets, pages{lengths})
        batch = dict(page_table=table{offsets})"
    );
    Ok((parameters, axes, batch))
}

fn require_heads(axes: &Axes) -> Result<(), String> {
    let (sizes @ [keys, values], heads) = ([axes.size('D')?, axes.size('V')?], axes.size('H')?);
    if !AttentionLayer::takes(sizes.map(|size| size as usize)) {
        return Err(format!(
            "ferrogemm has no attention for keys of {keys} with values of {values}"
        ));
    }
    axes.require('G', |shared| heads.is_multiple_of(shared), "a divisor of the query heads")
}

fn require_latent_sizes(axes: &Axes) -> Result<(), String> {
    let mut sizes = ['V', 'R'].into_iter().zip(AttentionLayer::LATENT_SIZES);
    sizes.try_for_each(|(axis, taken)| {
        axes.require(axis, |size| size == taken as u64, &taken.to_string())
    })
}
