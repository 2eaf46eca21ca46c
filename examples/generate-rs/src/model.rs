//! The forward pass of one sequence, over a paged cache.

use std::mem;

use ferrogemm::{
    Activate, Activation, Buffer, E4M3, Element, Embedding, Format, KvCache, Linear, Moe, Operand,
    PageTable, PagedAttention, Result, RmsNorm, Rope, Route, Stream, Tensor, TensorMut,
};

use crate::config::Config;
use crate::weights::{Half, Layer, Matrix, Weights};

pub const PAGE: usize = 16;
const FP8: Format = Format::FP8_TOKEN;

/// A row for each token of a step. Its views may be narrower, so that all layers can share it.
struct Rows<T: Element> {
    buffer: Buffer<T>,
    count: usize,
}

impl<T: Element> Rows<T> {
    fn new(stream: &Stream, count: usize, widest: usize) -> Result<Self> {
        Ok(Self { buffer: stream.zeros(count * widest)?, count })
    }

    fn view(&self, width: usize) -> Result<Tensor<'_>> {
        self.buffer.tensor(&[self.buffer.len()])?.as_strided(0, &[self.count, width], &[width, 1])
    }

    fn view_mut(&mut self, width: usize) -> Result<TensorMut<'_>> {
        let whole = self.buffer.tensor_mut(&[self.buffer.len()])?;
        whole.as_strided(0, &[self.count, width], &[width, 1])
    }
}

/// The input of a product: FP8 for an FP8 weight, and otherwise plain.
struct Input<T: Half> {
    plain: Rows<T>,
    codes: Rows<E4M3>,
    scales: Rows<f32>,
}

impl<T: Half> Input<T> {
    fn fp8_mut(&mut self, width: usize) -> Result<(TensorMut<'_>, TensorMut<'_>)> {
        Ok((self.codes.view_mut(width)?, self.scales.view_mut(FP8.scale_shape(1, width)[1])?))
    }

    fn multiply<U: Element>(
        &self,
        stream: &Stream,
        weight: &Matrix<T>,
        out: &mut Rows<U>,
    ) -> Result<()> {
        let [n, k] = [weight.shape[0], weight.shape[1]];
        let product = if weight.is_fp8() {
            let x =
                Operand::scaled(self.codes.view(k)?, self.scales.view(FP8.scale_shape(1, k)[1])?);
            Linear::of_quantized(x, weight.operand()?)
        } else {
            Linear::new(self.plain.view(k)?, weight.operand()?)
        };
        product.run(stream, out.view_mut(n)?)
    }
}

/// The inputs and the intermediate results for a fixed number of new tokens.
pub struct Step<T: Half> {
    count: usize,
    has_residual: bool,
    /// The tokens, their positions, and the sequence's length with them.
    integers: Buffer<i32>,
    /// What the last sublayer adds to the residual.
    update: Rows<T>,
    residual: Rows<T>,
    /// The residual before the first layer.
    zeros: Rows<T>,
    sum: Rows<T>,
    input: Input<T>,
    projected: Rows<T>,
    query: Buffer<T>,
    attended: Buffer<T>,
    router_logits: Rows<f32>,
    expert_ids: Rows<i32>,
    expert_weights: Rows<f32>,
    logits: Buffer<f32>,
}

impl<T: Half> Step<T> {
    /// The new tokens are those of `text` from `first` on.
    pub fn set(&mut self, stream: &Stream, text: &[u32], first: usize) -> Result<()> {
        let tokens = text[first..].iter().map(|&token| token as i32);
        let integers = Vec::from_iter(tokens.chain(first as i32..=text.len() as i32));
        stream.write(&integers, &mut self.integers, 0)
    }

    /// Adds the update to the residual, and makes the norm of that the input.
    fn add_and_norm(
        &mut self,
        stream: &Stream,
        weight: &Buffer<T>,
        config: &Config,
        to_fp8: bool,
    ) -> Result<()> {
        let width = config.hidden;
        let norm = RmsNorm::new(self.update.view(width)?, weight.tensor(&[width])?, config.eps);
        let residual = if self.has_residual { &self.residual } else { &self.zeros };
        let (residual, sum) = (residual.view(width)?, self.sum.view_mut(width)?);
        if to_fp8 {
            let (codes, scales) = self.input.fp8_mut(width)?;
            norm.run_quantized_with_residual(stream, FP8, residual, codes, scales, sum)?;
        } else {
            norm.run_with_residual(stream, residual, self.input.plain.view_mut(width)?, sum)?;
        }
        mem::swap(&mut self.residual, &mut self.sum);
        self.has_residual = true;
        Ok(())
    }

    fn mlp(&mut self, stream: &Stream, layer: &Layer<T>, config: &Config) -> Result<()> {
        self.add_and_norm(stream, &layer.mlp_norm, config, layer.gate_up.is_fp8())?;
        self.input.multiply(stream, &layer.gate_up, &mut self.projected)?;
        let (both, width) =
            (self.projected.view(layer.gate_up.shape[0])?, layer.gate_up.shape[0] / 2);
        let half = |start| both.as_strided(start, &[self.count, width], both.strides());
        let activate = Activate::new(half(0)?, half(width)?, Activation::default());
        if layer.down.is_fp8() {
            let (codes, scales) = self.input.fp8_mut(width)?;
            activate.run_quantized(stream, FP8, codes, scales)?;
        } else {
            activate.run(stream, self.input.plain.view_mut(width)?)?;
        }
        self.input.multiply(stream, &layer.down, &mut self.update)
    }

    fn experts(
        &mut self,
        stream: &Stream,
        layer: &Layer<T>,
        router: &Matrix<T>,
        config: &Config,
    ) -> Result<()> {
        let Config { hidden, top_k, renormalizes, .. } = *config;
        self.add_and_norm(stream, &layer.mlp_norm, config, false)?;
        let (x, ids, weights) =
            (self.input.plain.view(hidden)?, &mut self.expert_ids, &mut self.expert_weights);
        Linear::new(x, router.operand()?)
            .run(stream, self.router_logits.view_mut(router.shape[0])?)?;
        let route =
            Route::softmax(self.router_logits.view(router.shape[0])?).renormalize(renormalizes);
        route.run(stream, ids.view_mut(top_k)?, weights.view_mut(top_k)?)?;
        Moe::new(
            x,
            ids.view(top_k)?,
            weights.view(top_k)?,
            layer.gate_up.operand()?,
            layer.down.operand()?,
        )
        .run(stream, self.update.view_mut(hidden)?)
    }
}

pub struct Model<'c, T: Half> {
    config: &'c Config,
    weights: Weights<T>,
    pages: usize,
    /// The sequence has the pages in order, so a token's slot is its position.
    block_table: Buffer<i32>,
    rope_table: Buffer<f32>,
    /// Each layer's keys and values.
    caches: Vec<[Buffer<T>; 2]>,
}

impl<'c, T: Half> Model<'c, T> {
    pub fn new(
        stream: &Stream,
        config: &'c Config,
        weights: Weights<T>,
        pages: usize,
    ) -> Result<Self> {
        let cache = || stream.zeros(pages * PAGE * config.kv_heads * config.head_size);
        let caches = (0..config.layers).map(|_| Ok([cache()?, cache()?])).collect::<Result<_>>()?;
        let block_table = stream.upload(&Vec::from_iter(0..pages as i32))?;
        let rope_table = stream.upload(&config.rope_table(pages * PAGE))?;
        Ok(Self { config, weights, pages, block_table, rope_table, caches })
    }

    pub fn step(&self, stream: &Stream, count: usize) -> Result<Step<T>> {
        let Config { hidden, heads, head_size, top_k, .. } = *self.config;
        // For a layer of experts, the second is their number.
        let widths = |layer: &Layer<T>| layer.qkv.shape[0].max(layer.gate_up.shape[0]);
        let widest = self.weights.layers.iter().map(widths).fold(hidden, usize::max);
        let rows = |width| Rows::new(stream, count, width);
        Ok(Step {
            count,
            has_residual: false,
            integers: stream.zeros(2 * count + 1)?,
            update: rows(hidden)?,
            residual: rows(hidden)?,
            zeros: rows(hidden)?,
            sum: rows(hidden)?,
            input: Input {
                plain: rows(widest)?,
                codes: Rows::new(stream, count, widest)?,
                scales: Rows::new(stream, count, FP8.scale_shape(1, widest)[1])?,
            },
            projected: rows(widest)?,
            query: stream.zeros(count * heads * head_size)?,
            attended: stream.zeros(count * heads * head_size)?,
            router_logits: Rows::new(stream, count, widest)?,
            expert_ids: Rows::new(stream, count, top_k)?,
            expert_weights: Rows::new(stream, count, top_k)?,
            logits: stream.zeros(self.weights.vocabulary)?,
        })
    }

    /// Takes the step's tokens into the cache, and gives the last one's logits.
    pub fn forward<'s>(&mut self, stream: &Stream, step: &'s mut Step<T>) -> Result<Tensor<'s>> {
        let (config, count) = (self.config, step.count);
        let table_shape @ [vocabulary, hidden] = [self.weights.vocabulary, config.hidden];
        let tokens = step.integers.tensor(&[2 * count + 1])?.as_strided(0, &[count], &[1])?;
        Embedding::new(tokens, self.weights.embedding.tensor(&table_shape)?)
            .run(stream, step.update.view_mut(hidden)?)?;
        step.has_residual = false;
        for index in 0..config.layers {
            self.attention(stream, index, step)?;
            match &self.weights.layers[index] {
                layer @ Layer { router: Some(router), .. } => {
                    step.experts(stream, layer, router, config)?
                }
                layer => step.mlp(stream, layer, config)?,
            }
        }
        step.add_and_norm(stream, &self.weights.norm, config, false)?;
        let last = step.input.plain.view(hidden)?.as_strided(
            (count - 1) * hidden,
            &[1, hidden],
            &[hidden, 1],
        )?;
        let tied = self.weights.embedding.tensor(&table_shape)?.into();
        let head = self.weights.head.as_ref().map_or(Ok(tied), Matrix::operand)?;
        Linear::new(last, head).run(stream, step.logits.tensor_mut(&[1, vocabulary])?)?;
        step.logits.tensor(&[1, vocabulary])
    }

    fn attention(&mut self, stream: &Stream, index: usize, step: &mut Step<T>) -> Result<()> {
        let Config { hidden, heads, kv_heads, head_size: size, eps, .. } = *self.config;
        let (layer, [keys, values], count) =
            (&self.weights.layers[index], &mut self.caches[index], step.count);
        step.add_and_norm(stream, &layer.attention_norm, self.config, layer.qkv.is_fp8())?;
        step.input.multiply(stream, &layer.qkv, &mut step.projected)?;

        let qkv = step.projected.view(layer.qkv.shape[0])?;
        let part = |first, heads| {
            qkv.as_strided(first * size, &[count, heads, size], &[qkv.strides()[0], size, 1])
        };
        let integers = step.integers.tensor(&[2 * count + 1])?;
        let positions = integers.as_strided(count, &[count], &[1])?;
        let table = self.rope_table.tensor(&[self.pages * PAGE, size])?;
        let mut rope = Rope::new(part(0, heads)?, part(heads, kv_heads)?, table, positions);
        if let Some([query, key]) = &layer.head_norms {
            rope = rope.query_norm(query.tensor(&[size])?, eps).key_norm(key.tensor(&[size])?, eps);
        }
        let (paged, query) =
            (&[self.pages, PAGE, kv_heads, size], step.query.tensor_mut(&[count, heads, size])?);
        let cache = KvCache::paged(keys.tensor_mut(paged)?, values.tensor_mut(paged)?);
        rope.run_and_append(
            stream,
            query,
            cache,
            positions,
            Some(part(heads + kv_heads, kv_heads)?),
        )?;

        let (shape, length) =
            (&[1, count, heads, size], integers.as_strided(2 * count, &[1], &[1])?);
        let table = PageTable::dense(self.block_table.tensor(&[1, self.pages])?, length);
        PagedAttention::new(
            step.query.tensor(shape)?,
            keys.tensor(paged)?,
            values.tensor(paged)?,
            table,
        )
        .run(stream, step.attended.tensor_mut(shape)?)?;
        Linear::new(step.attended.tensor(&[count, heads * size])?, layer.projection.operand()?)
            .run(stream, step.update.view_mut(hidden)?)
    }
}
