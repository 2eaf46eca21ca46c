//! A checkpoint's weights on the device, with the projections of one input fused.

use std::collections::BTreeSet;

use ferrogemm::{Buffer, DType, Element, Format, Operand, Stream, bf16, f16};
use ferrogemm_checkpoint::{Checkpoint, Entry};
use zerocopy::{FromBytes, IntoBytes};

use crate::config::Config;
use crate::{Result, require};

const BLOCK: usize = Format::FP8_BLOCK.block()[0];

/// The type of the activations, and of the weights that are not FP8.
pub trait Half: Element + FromBytes + IntoBytes {}
impl Half for bf16 {}
impl Half for f16 {}

/// `[N, K]`, or a stack of experts `[E, N, K]`.
pub struct Matrix<T: Half> {
    pub shape: Vec<usize>,
    values: Values<T>,
}

enum Values<T: Half> {
    Plain(Buffer<T>),
    Fp8 { codes: Buffer<u8>, scales: Buffer<f32>, scale_shape: Vec<usize> },
}

impl<T: Half> Matrix<T> {
    pub fn is_fp8(&self) -> bool {
        matches!(self.values, Values::Fp8 { .. })
    }

    pub fn operand(&self) -> ferrogemm::Result<Operand<'_>> {
        Ok(match &self.values {
            Values::Plain(values) => values.tensor(&self.shape)?.into(),
            Values::Fp8 { codes, scales, scale_shape } => {
                Operand::scaled(codes.tensor(&self.shape)?, scales.tensor(scale_shape)?)
                    .with_format(Format::FP8_BLOCK)
            }
        })
    }
}

pub struct Layer<T: Half> {
    pub attention_norm: Buffer<T>,
    pub qkv: Matrix<T>,
    pub head_norms: Option<[Buffer<T>; 2]>,
    pub projection: Matrix<T>,
    pub mlp_norm: Buffer<T>,
    pub router: Option<Matrix<T>>,
    pub gate_up: Matrix<T>,
    pub down: Matrix<T>,
}

pub struct Weights<T: Half> {
    pub vocabulary: usize,
    pub embedding: Buffer<T>,
    pub layers: Vec<Layer<T>>,
    pub norm: Buffer<T>,
    /// Without one, the embedding serves.
    pub head: Option<Matrix<T>>,
}

impl<T: Half> Weights<T> {
    pub fn load(stream: &Stream, config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        let names = checkpoint.entries().map(Entry::name);
        let left = names.filter(|name| !name.ends_with("rotary_emb.inv_freq")).collect();
        let mut loader = Loader { stream, checkpoint, left };
        let embedding = loader.plain("model.embed_tokens")?;
        let layer = |index| loader.layer(&format!("model.layers.{index}"), config.has_head_norms);
        let layers = (0..config.layers).map(layer).collect::<Result<Vec<_>>>()?;
        let norm = loader.plain("model.norm")?;
        let is_tied = config.ties_embedding && !loader.left.contains("lm_head.weight");
        let head = (!is_tied).then(|| loader.fused(&["lm_head".into()], None)).transpose()?;
        let width = (config.heads + 2 * config.kv_heads) * config.head_size;
        let fits = |Layer { qkv, gate_up, down, .. }: &Layer<T>| {
            let intermediate = down.shape[down.shape.len() - 1];
            qkv.shape == [width, config.hidden]
                && gate_up.shape.ends_with(&[2 * intermediate, config.hidden])
                && down.shape.ends_with(&[config.hidden, intermediate])
        };
        require(layers.iter().all(fits), "projections of the sizes in the config")?;
        let unknown = loader.left.first().unwrap_or(&"");
        require(loader.left.is_empty(), &format!("a model without {unknown}"))?;
        Ok(Self { vocabulary: embedding.len() / config.hidden, embedding, layers, norm, head })
    }
}

/// Hands out a checkpoint's weights, and knows which are left.
struct Loader<'a> {
    stream: &'a Stream,
    checkpoint: &'a Checkpoint,
    left: BTreeSet<&'a str>,
}

impl<'a> Loader<'a> {
    fn layer<T: Half>(&mut self, name: &str, has_head_norms: bool) -> Result<Layer<T>> {
        let (attention, mlp) = (format!("{name}.self_attn"), format!("{name}.mlp"));
        let has_experts = self.left.contains(&*format!("{mlp}.gate.weight"));
        let router = has_experts.then(|| self.fused(&[format!("{mlp}.gate")], None)).transpose()?;
        let experts = router.as_ref().map(|router| router.shape[0]);
        let mlps = experts.map_or(vec![mlp.clone()], |count| {
            (0..count).map(|expert| format!("{mlp}.experts.{expert}")).collect()
        });
        let projections = |modules: &[String], parts: &[&str]| -> Vec<String> {
            let pairs = modules.iter().flat_map(|module| parts.iter().map(move |it| (module, it)));
            pairs.map(|(module, part)| format!("{module}.{part}_proj")).collect()
        };
        let mut norm = |part| self.plain(&format!("{attention}.{part}_norm"));
        let head_norms = if has_head_norms { Some([norm("q")?, norm("k")?]) } else { None };
        let attention = &[attention];
        Ok(Layer {
            attention_norm: self.plain(&format!("{name}.input_layernorm"))?,
            qkv: self.fused(&projections(attention, &["q", "k", "v"]), None)?,
            head_norms,
            projection: self.fused(&projections(attention, &["o"]), None)?,
            mlp_norm: self.plain(&format!("{name}.post_attention_layernorm"))?,
            router,
            gate_up: self.fused(&projections(&mlps, &["gate", "up"]), experts)?,
            down: self.fused(&projections(&mlps, &["down"]), experts)?,
        })
    }

    fn take(&mut self, module: &str) -> Result<&'a Entry> {
        let name = format!("{module}.weight");
        self.left.remove(&*name);
        self.checkpoint.get(&name).ok_or(format!("this example needs a tensor {name}").into())
    }

    fn plain<T: Half>(&mut self, module: &str) -> Result<Buffer<T>> {
        let entry = self.take(module)?;
        self.upload_plain(&[entry])
    }

    /// Their rows one after the other, perhaps as a stack of equal parts.
    fn fused<T: Half>(&mut self, modules: &[String], experts: Option<usize>) -> Result<Matrix<T>> {
        let entries = modules.iter().map(|module| self.take(module)).collect::<Result<Vec<_>>>()?;
        let width = entries.first().and_then(|entry| entry.shape().last()).copied().unwrap_or(0);
        let is_matrix = |entry: &&Entry| matches!(entry.shape(), &[_, cols] if cols == width);
        require(
            width > 0 && entries.iter().all(is_matrix),
            &format!("matrices of one width in {modules:?}"),
        )?;
        let rows =
            entries.iter().map(|entry| entry.shape()[0]).sum::<usize>() / experts.unwrap_or(1);
        let stacked = |matrix: [usize; 2]| experts.into_iter().chain(matrix).collect();
        let shape = stacked([rows, width]);
        if entries.iter().all(|entry| entry.format().is_none()) {
            return Ok(Matrix { shape, values: Values::Plain(self.upload_plain(&entries)?) });
        }
        let mut scales = Vec::new();
        for (module, entry) in modules.iter().zip(&entries) {
            let is_whole =
                entry.format() == Some(Format::FP8_BLOCK) && entry.shape()[0] % BLOCK == 0;
            let expected =
                format!("16 bits, or FP8 in whole blocks of {BLOCK}x{BLOCK}, throughout {module}");
            require(is_whole, &expected)?;
            scales.extend(entry.scales().ok_or(expected)?.read()?);
        }
        let (codes, scales) = (self.upload(&entries)?, self.stream.upload(&scales)?);
        let scale_shape = stacked(Format::FP8_BLOCK.scale_shape(rows, width));
        Ok(Matrix { shape, values: Values::Fp8 { codes, scales, scale_shape } })
    }

    fn upload_plain<T: Half>(&self, entries: &[&Entry]) -> Result<Buffer<T>> {
        let dtype = if T::DTYPE == DType::F16 { "float16" } else { "bfloat16" };
        for entry in entries {
            let expected = format!("a model in BF16 or FP16, with {} in {dtype}", entry.name());
            require(entry.dtype() == dtype, &expected)?;
        }
        self.upload(entries)
    }

    fn upload<T: Element + FromBytes + IntoBytes>(&self, entries: &[&Entry]) -> Result<Buffer<T>> {
        let bytes = entries.iter().map(|entry| entry.bytes()).sum::<usize>();
        let mut values = T::new_vec_zeroed(bytes / size_of::<T>()).map_err(|_| "out of memory")?;
        let mut start = 0;
        for entry in entries {
            entry.read_into(&mut values.as_mut_bytes()[start..][..entry.bytes()])?;
            start += entry.bytes();
        }
        Ok(self.stream.upload(&values)?)
    }
}
