//! The products that one device makes of a module's projections, joined and split as serving
//! engines do it.

use ferrogemm::DType;
use ferrogemm::internals::{
    BlockDiagonalLayer, GappedLayer, GatedLayer, Input, LinearLayer, ProductKind,
};

use super::architecture::Heads;
use super::config::Config;
use super::experts::{DOWNS, activation};
use super::layer::{LARGEST_SIZE, Layer, Weights, plain_linear};
use super::matrix::{Matrix, Module};
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub struct Parallelism {
    pub tensor: usize,
    pub expert: usize,
}

impl Parallelism {
    pub const NONE: Self = Self { tensor: 1, expert: 1 };
}

/// Projections of one input that become one product.
const JOINED: &[&[&str]] = &[
    &["q_proj", "k_proj", "v_proj"],
    // Where the keys serve as values, engines load them twice.
    &["q_proj", "k_proj", "k_proj"],
    &["wq", "wk", "wv"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["q_a_proj", "kv_proj"],
    &["wq_a", "wkv"],
    &["kv_proj", "gate_proj"],
    &["wkv", "wgate"],
];

/// What tensor parallelism divides.
#[derive(Clone, Copy, PartialEq)]
enum Split {
    Nothing,
    Outputs,
    /// The same, but devices repeat heads when there are too few to share out.
    KeyHeads,
    /// Queries and then two such parts.
    AllHeads,
    Inputs,
    /// The blocks of block-diagonal weights.
    Blocks,
    Unknown,
}

impl Split {
    fn of(module: &str, projection: &str) -> Self {
        let is_in = |words: &[&str]| words.iter().any(|word| module.contains(word));
        match projection {
            _ if is_in(&["visual", "vision", "audio"]) => Self::Unknown,
            "q_proj" | "k_proj" if is_in(&["indexer"]) => Self::Unknown,
            _ if is_in(&["indexer", "compressor"]) => Self::Nothing,
            "q_a_proj" | "kv_a_proj_with_mqa" | "kv_proj" | "wq_a" | "wkv" => Self::Nothing,
            "q_proj" | "q_b_proj" | "kv_b_proj" | "wq_b" => Self::Outputs,
            "gate_proj" | "up_proj" | "gate_up_proj" | "w1" | "w3" => Self::Outputs,
            _ if projection.starts_with("in_proj_") => Self::Outputs,
            "k_proj" | "v_proj" => Self::KeyHeads,
            "qkv_proj" | "wqkv" => Self::AllHeads,
            "o_proj" | "o_b_proj" | "wo_b" | "out_proj" | "down_proj" | "w2" => Self::Inputs,
            "o_a_proj" | "wo_a" => Self::Blocks,
            _ => Self::Unknown,
        }
    }
}

/// One device's share of `size`.
pub fn share(size: usize, what: &str, degree: usize, option: &str) -> Result<usize> {
    if !size.is_multiple_of(degree) {
        return Err(format!("{option} {degree} does not divide {what}, {size}").into());
    }
    Ok(size / degree)
}

/// The grouped or dense product of these weights.
pub fn product(Matrix { kind, experts, shape: [n, k], .. }: Matrix) -> Result<Layer> {
    if n.max(k) > LARGEST_SIZE {
        return Err(format!("{n}x{k} weights exceed {LARGEST_SIZE} on a side").into());
    }
    Ok(Layer::product(kind, Weights { experts, n, k })?)
}

/// A module's projections that belong to no routed expert.
pub struct Projections<'a> {
    pub config: &'a Config,
    /// Those of each kind of layer. A config may lack them unless they are to be shared out.
    pub heads: &'a Result<Vec<Heads>>,
    pub name: &'a str,
    pub module: &'a Module,
    pub float: DType,
}

impl Projections<'_> {
    pub fn layers(&self, parallelism: Parallelism) -> Result<Vec<Layer>> {
        // Under expert parallelism, engines may give each device the whole of the shared experts.
        let may_be_whole = parallelism.expert > 1 && self.name.contains("shared");
        let mut layers = Vec::new();
        for parts in self.products(parallelism == Parallelism::NONE) {
            for degree in [parallelism.tensor].into_iter().chain(may_be_whole.then_some(1)) {
                self.add_shares(&parts, degree, &mut layers)?;
            }
        }
        if parallelism == Parallelism::NONE {
            layers.extend(self.gated());
        }
        Ok(layers)
    }

    /// What a gated MLP adds if transformers' module is fused, which takes quantized weights.
    fn gated(&self) -> Vec<Layer> {
        let find = |names: &[&str]| {
            let matrix = names.iter().find_map(|&name| self.module.get(name));
            matrix
                .filter(|it| it.experts.is_none() && matches!(it.kind.inputs[1], Input::Scaled(_)))
        };
        let (Some(_), Some(&Matrix { kind, shape, bias, .. }), Some((activation, clamps))) = (
            find(&["gate_proj", "w1", "gate_up_proj"]),
            find(&DOWNS),
            activation(self.config, true),
        ) else {
            return Vec::new();
        };
        let down = LinearLayer { float: self.float, bias, ..plain_linear(kind, shape) };
        let layers = clamps.iter().map(|&clamps| GatedLayer { down, activation, clamps });
        layers.filter(|_| LinearLayer::takes(kind)).map(Layer::Gated).collect()
    }

    /// The projections in each product. A model on one device also runs as transformers has it, unjoined.
    fn products(&self, is_whole: bool) -> Vec<Vec<&str>> {
        let matrix = |name: &str| self.module.get(name).filter(|matrix| matrix.experts.is_none());
        let mut products: Vec<Vec<&str>> = Vec::new();
        for &names in JOINED {
            let input = |name| matrix(name).map(|matrix| (matrix.kind, matrix.shape[1]));
            let is_free = |name| !products.iter().any(|product| product.contains(name));
            let fits =
                |name: &&'static str| input(name).is_some() && input(name) == input(names[0]);
            if names.iter().all(fits) && names.iter().all(is_free) {
                products.push(names.to_vec());
            }
        }
        let joined = products.concat();
        for name in self.module.keys().filter(|name| matrix(name).is_some()) {
            // Engines differ on whether projections that every device repeats are one product.
            if is_whole
                || !joined.contains(&&**name)
                || Split::of(self.name, name) == Split::Nothing
            {
                products.push(vec![name]);
            }
        }
        products
    }

    fn add_shares(&self, parts: &[&str], degree: usize, layers: &mut Vec<Layer>) -> Result<()> {
        let (first, split) = (self.module[parts[0]], Split::of(self.name, parts[0]));
        let (mut n, k) = (0, first.shape[1]);
        for name in parts {
            n += self.rows(name, degree)?;
        }
        let shapes = match split {
            Split::Blocks => {
                let all = self.config.size(&["o_groups"])?;
                let blocks = share(all, "o_groups", degree, "--tp")?;
                let shape = [n / all, k];
                product(Matrix { shape, ..first })?;
                layers.push(Layer::BlockDiagonal(BlockDiagonalLayer {
                    kind: first.kind,
                    blocks,
                    shape,
                }));
                return Ok(());
            }
            Split::Inputs => {
                vec![[n, share(k, &format!("the inputs of {}", parts[0]), degree, "--tp")?]]
            }
            // Whichever way an engine goes, it is one of these. Four-bit values come in pairs.
            Split::Unknown => {
                let by_outputs = n.is_multiple_of(degree).then_some([n / degree, k]);
                let by_inputs =
                    k.is_multiple_of(degree.saturating_mul(2)).then_some([n, k / degree]);
                [Some([n, k]), by_outputs, by_inputs].into_iter().flatten().collect()
            }
            _ => vec![[n, k]],
        };
        let bias = parts.iter().find_map(|name| self.module[*name].bias);
        for shape in shapes {
            layers.push(product(Matrix { shape, ..first })?);
            if parts == ["kv_b_proj"] && first.kind == ProductKind::FP8 {
                layers.extend(self.gapped(shape)?);
            }
            let plain = plain_linear(first.kind, shape);
            for &is_transposed in first.layouts() {
                let layer = LinearLayer { float: self.float, bias, is_transposed, ..plain };
                if layer != plain && LinearLayer::takes(first.kind) {
                    layers.push(Layer::Linear(layer));
                }
            }
        }
        Ok(())
    }

    /// Engines may have latent attention's keys and values written around the rotary keys.
    fn gapped(&self, shape: [usize; 2]) -> Result<Option<Layer>> {
        let sizes = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"];
        let [left, mid, right] = sizes.map(|name| self.config.optional(&[name]));
        let (Some(left), Some(mid), Some(right)) = (left?, mid?, right?) else { return Ok(None) };
        let layer = GappedLayer { kind: ProductKind::FP8, shape, head_splits: [left, mid, right] };
        Ok(shape[0].is_multiple_of(left + right).then_some(Layer::Gapped(layer)))
    }

    /// One device's rows of a projection.
    fn rows(&self, name: &str, degree: usize) -> Result<usize> {
        let (rows, split) = (self.module[name].shape[0], Split::of(self.name, name));
        if degree == 1 || !matches!(split, Split::Outputs | Split::KeyHeads | Split::AllHeads) {
            return Ok(rows);
        }
        let mut with_repeats = rows;
        if split != Split::Outputs {
            let kinds = self.heads.as_ref().map_err(ToString::to_string)?;
            let has_rows = |heads: &&Heads| {
                rows == heads.keys * if name == "v_proj" { heads.value_size } else { heads.size }
            };
            let heads = kinds.iter().find(has_rows).unwrap_or(&kinds[0]);
            let keys = heads.keys.max(degree);
            share(keys, "the number of key heads", degree, "--tp")?;
            with_repeats += (keys - heads.keys)
                * match split {
                    Split::AllHeads => heads.size + heads.value_size,
                    _ => rows / heads.keys,
                };
        }
        share(with_repeats, &format!("the outputs of {}", name.escape_debug()), degree, "--tp")
    }
}
