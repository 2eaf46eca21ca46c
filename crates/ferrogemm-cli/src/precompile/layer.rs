//! The layers that can be prepared for.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::{
    AttentionForm, AttentionLayer, BlockDiagonalLayer, DeltaNetLayer, GappedLayer, GatedLayer,
    GemmLayer, IndexerLayer, LinearLayer, MoeLayer, MoeVariant, NormLayer, PrenormLayer,
    ProductKind, Rig, RouteLayer, RouteScores, pack_scales_as_engines_do,
};
use ferrogemm::{DType, Result, Stream};

pub const LARGEST_SIZE: usize = 1 << 20;
pub const MOST_EXPERTS: usize = 4096;

/// `[N, K]`, or one such matrix for each expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weights {
    pub experts: Option<usize>,
    pub n: usize,
    pub k: usize,
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let size = |part: &str| part.trim().parse().ok().filter(|n| (1..=LARGEST_SIZE).contains(n));
        match text.split(['x', 'X', ',']).map(size).collect::<Vec<_>>()[..] {
            [Some(n), Some(k)] => Ok(Self { experts: None, n, k }),
            [experts @ Some(..=MOST_EXPERTS), Some(n), Some(k)] => Ok(Self { experts, n, k }),
            _ => Err(format!(
                "expected NxK or GxNxK, such as 7168x2048, with sizes from 1 to {LARGEST_SIZE} \
                 and at most {MOST_EXPERTS} experts"
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant)]
pub enum Layer {
    /// Without experts, it is also called as a linear layer with no options.
    Product(GemmLayer),
    Linear(LinearLayer),
    BlockDiagonal(BlockDiagonalLayer),
    Gapped(GappedLayer),
    Moe(MoeLayer, MoeVariant),
    Route(RouteLayer),
    Indexer(IndexerLayer),
    Attention(AttentionLayer),
    DeltaNet(DeltaNetLayer),
    Prenorm(PrenormLayer),
    Norm(NormLayer),
    Gated(GatedLayer),
}

impl Layer {
    pub fn product(
        kind: ProductKind,
        Weights { experts, n, k }: Weights,
    ) -> std::result::Result<Self, String> {
        if kind.accumulates && experts.is_some() {
            return Err(format!("--op {kind} takes no experts"));
        }
        Ok(Self::Product(GemmLayer { kind, experts, shape: [n, k] }))
    }

    /// Where it stands in a listing. Only equal layers have equal places.
    pub fn place(&self) -> impl Ord + use<> {
        let of_product = |kind: ProductKind, experts, shape| {
            let named = ProductKind::NAMED.iter().take_while(|named| named.1 != kind).count();
            Some((named, kind.to_string(), experts, shape))
        };
        let place = match *self {
            Self::Product(layer) => (0, of_product(layer.kind, layer.experts, layer.shape)),
            Self::Linear(layer) => (1, of_product(layer.kind, None, layer.shape)),
            Self::BlockDiagonal(_) | Self::Gapped(_) => (2, None),
            Self::Moe(..) => (3, None),
            Self::Route(_) => (4, None),
            Self::Indexer(_) => (5, None),
            Self::Attention(_) | Self::DeltaNet(_) => (6, None),
            Self::Prenorm(_) => (7, None),
            Self::Norm(_) => (8, None),
            Self::Gated(_) => (9, None),
        };
        (place, self.to_string(), format!("{self:?}"))
    }

    pub fn depends_on_tokens(&self) -> bool {
        !matches!(
            self,
            Self::Route(_)
                | Self::Indexer(_)
                | Self::Attention(_)
                | Self::DeltaNet(_)
                | Self::Prenorm(_)
                | Self::Norm(_)
        )
    }

    /// Makes the operation's own sample calls for `m` tokens.
    pub fn call(&self, stream: &Stream, m: usize) -> Result<()> {
        let rig = &mut Rig::new(stream);
        if let Self::Product(GemmLayer { kind: ProductKind::FP8, .. }) = self {
            pack_scales_as_engines_do(rig)?;
        }
        match *self {
            Self::Product(layer @ GemmLayer { kind, experts: None, shape })
                if LinearLayer::takes(kind) =>
            {
                layer.call(rig, m).and_then(|()| plain_linear(kind, shape).call(rig, m))
            }
            Self::Product(layer) => layer.call(rig, m),
            Self::Linear(layer) => layer.call(rig, m),
            Self::BlockDiagonal(layer) => layer.call(rig, m),
            Self::Gapped(layer) => layer.call(rig, m),
            Self::Moe(layer, variant) => layer.call(rig, variant, m),
            Self::Route(layer) => layer.call(rig),
            Self::Indexer(layer) => layer.call(rig),
            Self::Attention(layer) => layer.call(rig),
            Self::DeltaNet(layer) => layer.call(rig),
            Self::Prenorm(layer) => layer.call(rig),
            Self::Norm(layer) => layer.call(rig),
            Self::Gated(layer) => layer.call(rig, m),
        }
    }
}

/// The linear layer that a [`Layer::Product`] includes.
pub fn plain_linear(kind: ProductKind, shape: [usize; 2]) -> LinearLayer {
    LinearLayer { kind, shape, float: kind.output(), bias: None, is_transposed: false }
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = |holds: bool, text: &str| holds.then(|| text.to_owned());
        let of_float = |float| (float != DType::BF16).then(|| format!("for {float}"));
        let of_bias = |bias: Option<DType>| bias.map(|dtype| format!("{dtype} bias"));
        let of_kinds = |[first, second]: [ProductKind; 2]| match first == second {
            true => first.to_string(),
            false => format!("{first} and {second}"),
        };
        let options = match *self {
            Self::Product(GemmLayer { kind, experts, shape: [n, k] }) => {
                let experts = experts.map(|count| format!("{count}x")).unwrap_or_default();
                return write!(formatter, "{kind} {experts}{n}x{k}");
            }
            Self::Linear(LinearLayer { kind, shape: [n, k], float, bias, is_transposed }) => {
                write!(formatter, "linear {kind} {n}x{k}")?;
                vec![of_float(float), of_bias(bias), when(is_transposed, "transposed")]
            }
            Self::BlockDiagonal(BlockDiagonalLayer { kind, blocks, shape: [n, k] }) => {
                return write!(formatter, "batched {kind} {blocks}x{n}x{k}");
            }
            Self::Gapped(GappedLayer { kind, shape: [n, k], head_splits: [left, mid, right] }) => {
                return write!(formatter, "gapped {kind} {n}x{k}, heads of {left}+{mid}+{right}");
            }
            Self::Moe(MoeLayer { local, total, top_k, hidden, intermediate }, variant) => {
                write!(formatter, "moe with {local} of {total} experts, top {top_k}, ")?;
                write!(formatter, "{hidden} by {intermediate}")?;
                vec![
                    when(variant.kinds != [ProductKind::FP8; 2], &of_kinds(variant.kinds)),
                    of_float(variant.float),
                    when(variant.activation != "swiglu", variant.activation),
                    when(variant.clamps, "clamped"),
                    when(variant.is_interleaved, "interleaved"),
                    when(variant.weighs_input, "weights on the input"),
                    when(variant.is_transposed, "transposed"),
                    of_bias(variant.biases[0].or(variant.biases[1])),
                    variant.shared.map(|shared| {
                        format!("{} shared in {}", shared.intermediate, of_kinds(shared.kinds))
                    }),
                ]
            }
            Self::Route(layer @ RouteLayer { experts, groups: [groups, kept], .. }) => {
                let scores = match layer.scores {
                    RouteScores::Softmax => "softmax",
                    RouteScores::Sigmoid => "sigmoid",
                    RouteScores::SigmoidAfterTopK => "sigmoid_after_top_k",
                    RouteScores::SqrtSoftplus => "sqrtsoftplus",
                };
                write!(formatter, "route among {experts} experts by {scores}")?;
                vec![
                    of_float(layer.float),
                    when(layer.has_bias, "biased"),
                    when(kept < groups, &format!("{kept} of {groups} groups")),
                    when(layer.is_chosen, "already chosen"),
                ]
            }
            Self::Indexer(IndexerLayer { heads, head_size }) => {
                return write!(formatter, "indexer with {heads} heads of {head_size}");
            }
            Self::Attention(AttentionLayer { form, float, has_window, has_cap }) => {
                match form {
                    AttentionForm::Dense(size) => {
                        write!(formatter, "attention with heads of {size}")
                    }
                    AttentionForm::Paged(size) => {
                        write!(formatter, "paged_attention with heads of {size}")
                    }
                    AttentionForm::Latent => write!(formatter, "mla_attention"),
                    AttentionForm::Sparse => write!(formatter, "sparse_attention"),
                }?;
                vec![of_float(float), when(has_window, "windowed"), when(has_cap, "capped")]
            }
            Self::DeltaNet(DeltaNetLayer { size, float }) => {
                write!(formatter, "gated_delta_net with heads of {size}")?;
                vec![of_float(float)]
            }
            Self::Prenorm(PrenormLayer { shape: [n, k] }) => {
                return write!(formatter, "prenorm {n}x{k}");
            }
            Self::Norm(NormLayer { width, float }) => {
                write!(formatter, "rms_norm of {width}")?;
                vec![of_float(float)]
            }
            Self::Gated(GatedLayer { down, activation, clamps }) => {
                write!(formatter, "{activation} into {}", Self::Linear(down))?;
                vec![when(clamps, "clamped")]
            }
        };
        options.iter().flatten().try_for_each(|option| write!(formatter, ", {option}"))
    }
}
