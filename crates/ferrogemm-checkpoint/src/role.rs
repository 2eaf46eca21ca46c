//! Tells from its name and shape that a matrix is better left unquantized.

const HEADS: [&str; 10] = [
    "classifier",
    "embed_out",
    "head",
    "lm_head",
    "output",
    "output_layer",
    "output_projection",
    "qa_outputs",
    "score",
    "unembed",
];
const ROUTERS: [&str; 5] = ["coefficient", "gating", "router", "shared_expert_gate", "wg"];
const TABLES: [&str; 4] = ["relative_attention_bias", "shared", "wpe", "wte"];
/// Mamba reads these small weights itself, past their modules.
const STATE_SPACE: [&str; 2] = ["dt_proj", "x_proj"];
/// The gated delta net's decay and rate of update, whose errors build up over a sequence.
const RECURRENCE_GATES: [&str; 3] = ["in_proj_a", "in_proj_b", "in_proj_ba"];
/// Other models' names for the same, within their attention.
const SHORT_GATES: [&str; 2] = ["a_proj", "b_proj"];
const MOST_EXPERTS: usize = 1024;

/// What a protected matrix is for.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Head,
    Norm,
    RecurrenceGate,
    Router,
    StateSpace,
}

impl Role {
    /// The role of the module of this dotted name, whose weight is `[rows, cols]`.
    pub fn of(module: &str, [rows, cols]: [usize; 2]) -> Option<Self> {
        let module = module.to_ascii_lowercase();
        let parts: Vec<_> = module.split('.').collect();
        let last = *parts.last()?;
        let is_in_block = parts.iter().any(|part| part.parse::<u32>().is_ok());
        // The gate of a feed-forward layer goes by this name too, but is wider or inside an expert.
        let is_gate = last == "gate" && rows < cols && rows <= MOST_EXPERTS;
        let is_in_expert = parts.iter().any(|part| part.contains("expert"));
        let is_in_attention = parts.iter().any(|part| part.ends_with("attn"));
        if (is_gate && !is_in_expert) || parts.iter().any(|part| ROUTERS.contains(part)) {
            Some(Self::Router)
        } else if parts.contains(&"lm_head") || (HEADS.contains(&last) && !is_in_block) {
            Some(Self::Head)
        } else if parts.iter().any(|part| part.contains("emb")) || TABLES.contains(&last) {
            Some(Self::Embedding)
        } else if RECURRENCE_GATES.contains(&last)
            || (SHORT_GATES.contains(&last) && is_in_attention)
        {
            Some(Self::RecurrenceGate)
        } else if STATE_SPACE.contains(&last) {
            Some(Self::StateSpace)
        } else {
            last.contains("norm").then_some(Self::Norm)
        }
    }

    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Head => "output head",
            Self::Norm => "norm",
            Self::RecurrenceGate => "gate of a recurrence",
            Self::Router => "router",
            Self::StateSpace => "state-space projection",
        }
    }
}
