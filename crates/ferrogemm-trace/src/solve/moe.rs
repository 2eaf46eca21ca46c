//! The programs for mixture-of-experts layers.

use super::program::{Program, Solved};
use super::signature::{
    Axes, E4M3, F32, FLOATS, HALVES, I32, INDICES, Parameter, SCALAR, bind, number_in_name,
};
use crate::schema::Definition;

pub fn program(definition: &Definition) -> Solved {
    let is = |kind| definition.name.starts_with(kind);
    match () {
        _ if is("moe_fp8_block_scale_ds_routing") => deepseek_moe(definition),
        _ if is("moe_fp8_block_scale_renorm") => softmax_moe(definition),
        _ if is("trtllm_fp4_block_scale_moe") => trtllm_moe(definition, LOGITS, &FLOAT_EXPERTS),
        _ if is("trtllm_fp4_block_scale_routed_moe") => {
            trtllm_moe(definition, PACKED, &FLOAT_EXPERTS)
        }
        _ if is("trtllm_fp8_per_tensor_scale_moe") => trtllm_moe(definition, LOGITS, &FP8_EXPERTS),
        _ => Err("the name is that of no public kind of MoE layer".into()),
    }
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
const BLOCKS: [(char, char); 3] = [('H', 'h'), ('I', 'i'), ('J', 'j')];

/// Checks the experts' sizes, and returns how many of them a token chooses.
fn moe_top_k(definition: &Definition, axes: &Axes, all_experts: char) -> Result<u64, String> {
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
    axes.require_blocks(&BLOCKS)?;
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
    let axes = bind(definition, &parameters, 1)?;
    axes.require_blocks(&BLOCKS)?;
    let top_k = moe_top_k(definition, &axes, 'L')?;
    let body = format!("ids, weights = ferrogemm.route(logits, {top_k})\n{EXPERTS_CALL})");
    Ok(Program::new("Softmax routing, then a block-FP8 MoE layer.", &parameters, &body))
}

const LOGITS: Parameter = Parameter("logits", FLOATS, "TL");
/// An expert in the upper half of each word, and its BF16 weight in the lower.
const PACKED: Parameter = Parameter("packed", I32, "TK");

struct Experts {
    description: &'static str,
    parameters: &'static [Parameter],
    /// The lines that make `tokens` and `experts` into operands.
    operands: &'static str,
}

/// These definitions leave quantizing to the solution, and their references do not round.
const FLOAT_EXPERTS: Experts = Experts {
    description: "An MoE layer whose weights are first cast to the type of the tokens.",
    parameters: &[
        Parameter("tokens", HALVES, "TH"),
        Parameter("up_gate", FLOATS, "LJH"),
        Parameter("down", FLOATS, "LHI"),
    ],
    operands: "experts = up_gate.to(tokens.dtype), down.to(tokens.dtype)",
};

const FP8_EXPERTS: Experts = Experts {
    description: "An FP8 MoE layer with one scale for each projection of each expert.",
    parameters: &[
        Parameter("tokens", E4M3, "TH"),
        Parameter("up_gate", E4M3, "LJH"),
        Parameter("up_scales", F32, "L"),
        Parameter("gate_scales", F32, "L"),
        Parameter("down", E4M3, "LHI"),
        Parameter("down_scales", F32, "L"),
    ],
    operands:
        "of_rows = torch.stack([up_scales, gate_scales], 1).repeat_interleave(down.shape[2], 1)
        experts = (up_gate, of_rows[..., None]), (down, down_scales[:, None, None])
        tokens = tokens, up_scales.new_ones(len(tokens), 1)",
};

/// Those with one expert a token are Llama 4's: a sigmoid weighs the input, and a bias is ignored.
fn trtllm_moe(definition: &Definition, routing: Parameter, experts: &Experts) -> Solved {
    let (is_llama, is_packed) = (number_in_name(definition, "topk")? == 1, routing.0 == PACKED.0);
    let mut parameters = [&[routing], experts.parameters].concat();
    parameters.extend((is_llama && !is_packed).then_some(Parameter("unused_bias", FLOATS, "L")));
    parameters.push(Parameter("out", FLOATS, "TH"));
    let top_k = moe_top_k(definition, &bind(definition, &parameters, 1)?, 'L')?;
    let choice = match (is_packed, is_llama) {
        (true, _) => "packed >> 16, packed.view(torch.bfloat16)[:, ::2]".into(),
        (false, true) => {
            "ferrogemm.route(logits, 1, \"sigmoid_after_top_k\", renormalize=False)".into()
        }
        (false, false) => format!("ferrogemm.route(logits, {top_k})"),
    };
    let on_input = if is_llama { "weights_on_input=True, " } else { "" };
    let body = format!(
        "ids, weights = {choice}\n{}
        ferrogemm.moe(tokens, ids, weights, *experts, up_first=True, {on_input}out=out)",
        experts.operands
    );
    Ok(Program::new(experts.description, &parameters, &body))
}
