//! The layers that can be prepared for.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::{
    GemmLayer, IndexerLayer, MoeLayer, ProductKind, Rig, call_with_few_tokens,
};
use ferrogemm::{Result, Stream};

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
pub enum Layer {
    Product(GemmLayer),
    Moe(MoeLayer),
    Indexer(IndexerLayer),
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
        match *self {
            Self::Product(GemmLayer { kind, experts, shape }) => {
                let named = ProductKind::NAMED.iter().take_while(|named| named.1 != kind).count();
                (None, None, Some((named, kind.to_string(), experts, shape)))
            }
            Self::Moe(layer) => (None, Some(layer), None),
            Self::Indexer(layer) => (Some(layer), None, None),
        }
    }

    pub fn depends_on_tokens(&self) -> bool {
        !matches!(self, Self::Indexer(_))
    }

    /// Makes the operation's own sample calls for `m` tokens.
    pub fn call(&self, stream: &Stream, m: usize) -> Result<()> {
        let rig = &mut Rig::new(stream);
        match *self {
            Self::Product(
                layer @ GemmLayer { kind: ProductKind::FP8, experts: None, shape: [n, k] },
            ) => layer.call(rig, m).and_then(|()| call_with_few_tokens(rig, [m, n, k])),
            Self::Product(layer) => layer.call(rig, m),
            Self::Moe(layer) => layer.call(rig, m),
            Self::Indexer(layer) => layer.call(rig),
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Product(GemmLayer { kind, experts, shape: [n, k] }) => {
                let experts = experts.map(|count| format!("{count}x")).unwrap_or_default();
                write!(formatter, "{kind} {experts}{n}x{k}")
            }
            Self::Moe(MoeLayer { local, total, top_k, hidden, intermediate }) => write!(
                formatter,
                "moe with {local} of {total} experts, top {top_k}, {hidden} by {intermediate}"
            ),
            Self::Indexer(IndexerLayer { heads, head_size }) => {
                write!(formatter, "indexer with {heads} heads of {head_size}")
            }
        }
    }
}
