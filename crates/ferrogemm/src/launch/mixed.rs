//! Launches a product whose operands the tensor cores cannot take as they are.

use super::repack::repack;
use super::{cast, gemm, grouped, tma};
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::jit::KernelSpec;
use crate::ops::dequantize::Decoding;
use crate::ops::gemm::Product;
use crate::ops::grouped::Groups;
use crate::ops::matrices::Matrices;
use crate::ops::operand::{Factor, SCALE_BLOCK, values_per_element};
use crate::ops::scales::Scales;
use crate::plan;
use crate::plan::gemm::parameters::Extents;
use crate::plan::gemm::problem::Resources;
use crate::plan::mixed::kernel::{Parameters, SideView};
use crate::plan::mixed::types::{MixedTypes, STAGE_K, SideFormat};
use crate::plan::mixed::{MixedPlan, MixedProblem};
use crate::plan::strided::Strided;
use crate::{DType, Result, Settings};

/// From this many rows and columns on, the faster BF16 kernel repays a pass over each operand.
const WIDENS_FROM: usize = 512;
/// From this many tokens on, the FP8 kernel repays a pass over the scales.
const UNPACKS_FROM: usize = 33;
/// Rows of weights whose tiles are in flight together.
const BAND_ROWS: u32 = 2048;

/// Runs a non-empty product. With `groups`, its batch is the groups.
pub(crate) fn run(
    queue: &Queue,
    settings: Settings,
    product: &Product,
    groups: Option<&Groups>,
) -> Result<()> {
    let resources = Resources::new(queue.gpu.spec(), &settings)?;
    let (batch, m) =
        groups.map_or((product.batch, product.m), |groups| groups.typical(product.batch));
    let factors = [product.a, product.b];
    let is_block_fp8 = |factor: &Factor| {
        factor.values.dtype == DType::E4M3
            && factor.scales.is_some_and(|scales| scales.has_fp8_blocks())
    };
    let is_exact_in_bf16 = |factor: &Factor| match factor.scales {
        Some(scales) => scales.dtype() == DType::E8M0,
        None => factor.values.dtype == DType::BF16,
    };

    // The route sets the order of the sums, so an invariant call takes one route for every M.
    let call = Call { queue, settings };
    if product.k == 0 || settings.mixed_tiling.is_some() {
        call.decode_in_kernel(&resources, product, groups, [batch, m])
    } else if factors.iter().all(is_block_fp8) && (settings.batch_invariant || m >= UNPACKS_FROM) {
        call.convert_first(product, groups, Call::unpack_scales)
    } else if factors.iter().all(is_exact_in_bf16)
        && groups.is_none()
        && widening_pays(product, settings)
    {
        call.convert_first(product, groups, Call::widen)
    } else {
        call.decode_in_kernel(&resources, product, groups, [batch, m])
    }
}

/// Whether a dense product had better go to the BF16 kernel.
pub(super) fn widening_pays(product: &Product, settings: Settings) -> bool {
    !settings.batch_invariant && product.k > 0 && product.m.min(product.n) >= WIDENS_FROM
}

/// An operand, and the scratch memory of any copy that it now refers to.
type Converted<'q> = (Factor, Option<Scratch<'q>>);

#[derive(Clone, Copy)]
struct Call<'q> {
    queue: &'q Queue,
    settings: Settings,
}

impl<'q> Call<'q> {
    /// Hands the product to the ordinary kernels.
    fn convert_first(
        self,
        product: &Product,
        groups: Option<&Groups>,
        convert: fn(Self, Factor, [usize; 3]) -> Result<Converted<'q>>,
    ) -> Result<()> {
        let (a, _a_copy) = convert(self, product.a, [product.batch, product.m, product.k])?;
        let (b, _b_copy) = convert(self, product.b, [product.batch, product.n, product.k])?;
        let product = Product { a, b, ..*product };
        match groups {
            Some(groups) => grouped::grouped_gemm(self.queue, self.settings, &product, groups),
            None => gemm::gemm(self.queue, self.settings, &product),
        }
    }

    /// The operand with FP32 scales.
    fn unpack_scales(self, factor: Factor, [batch, rows, k]: [usize; 3]) -> Result<Converted<'q>> {
        let Some(scales) = factor.scales.filter(|scales| scales.dtype() != DType::F32) else {
            return Ok((factor, None));
        };
        let copies = if scales.entries.batch_stride == 0 { 1 } else { batch };
        let rows =
            if scales.entries.row_stride == 0 { 1 } else { rows.div_ceil(scales.rows_per_scale) };
        let shape @ [.., count] = [copies, rows, k.div_ceil(SCALE_BLOCK)];
        let scratch =
            Scratch::new(self.queue, (rows * count).saturating_mul(copies * size_of::<f32>()))?;
        let (address, dtype, batch_stride) = (scratch.address(), DType::F32, rows * count);
        let entries = Matrices { address, dtype, batch_stride, row_stride: 1, col_stride: rows };
        let entries = entries.window([0; 3], shape);
        let plan = plan::unpack_scales::plan(scales, entries, shape, self.settings)?;
        // SAFETY: the scales are a validated view, and scratch is released in stream order.
        unsafe { cast::run(self.queue, &plan)? };
        Ok((Factor { scales: Some(Scales { entries, ..scales }), ..factor }, Some(scratch)))
    }

    /// The operand in BF16.
    fn widen(self, factor: Factor, [batch, rows, k]: [usize; 3]) -> Result<Converted<'q>> {
        let Some(scales) = factor.scales else { return Ok((factor, None)) };
        let batch_stride = factor.values.batch_stride.max(scales.entries.batch_stride);
        let like = Matrices { dtype: DType::BF16, batch_stride, ..factor.values };
        let (scratch, out) = super::repack::room(self.queue, like, [batch, rows, k])?;
        let shape = [if batch_stride == 0 { 1 } else { batch }, rows, k];
        let plan = plan::decode::plan(&Decoding { shape, factor, out }, self.settings)?;
        // SAFETY: as above.
        unsafe { cast::run(self.queue, &plan)? };
        Ok((Factor { values: out, scales: None }, Some(scratch)))
    }

    /// The operand with rows that are contiguous and start on 16 bytes.
    fn align(self, factor: Factor, [batch, rows, k]: [usize; 3]) -> Result<Converted<'q>> {
        let len = k / values_per_element(factor.values.dtype);
        if k == 0 || tma::is_addressable(&factor.values, rows, len) {
            return Ok((factor, None));
        }
        let (scratch, values) =
            repack(self.queue, self.settings, factor.values, [batch, rows, len])?;
        Ok((Factor { values, ..factor }, Some(scratch)))
    }

    /// Plans for `typical` matrices and rows.
    fn decode_in_kernel(
        self,
        resources: &Resources,
        product: &Product,
        groups: Option<&Groups>,
        typical: [usize; 2],
    ) -> Result<()> {
        let (Self { queue, settings }, &Product { batch, m, n, k, .. }) = (self, product);
        let types = MixedTypes {
            weights: SideFormat::of(&product.b),
            tokens: SideFormat::of(&product.a),
            output: product.out.dtype,
            addend: product.c.map(|c| c.dtype),
            bias: product.bias.map(|bias| bias.dtype),
            is_grouped: groups.is_some(),
        };
        let [typical_batch, typical_m] = typical.map(|size| size as u32);
        let problem =
            MixedProblem { types, batch: typical_batch, m: typical_m, n: n as u32, k: k as u32 };
        let MixedPlan { kernel, blocks, .. } =
            MixedPlan::choose(&problem, resources, settings.mixed_tiling)?;
        let function = queue.gpu.function(&kernel)?;

        let (tokens, _tokens_copy) = self.align(product.a, [batch, m, k])?;
        let (weights, _weights_copy) = self.align(product.b, [batch, n, k])?;
        let groups =
            groups.map(|groups| grouped::readable(queue, settings, product, groups)).transpose()?;
        let swapped = product.transposed();
        let parameters = Parameters {
            weights: SideView::new(&weights, k),
            tokens: SideView::new(&tokens, k),
            extents: Extents {
                batch: batch as i32,
                rows: n as i32,
                cols: m as i32,
                k_stages: problem.k.div_ceil(STAGE_K) as i32,
                band_height: BAND_ROWS.min(problem.n).div_ceil(kernel.tiling.rows),
            },
            alpha: product.alpha,
            out: swapped.out.into(),
            c: swapped.c.map(Strided::from).unwrap_or_default(),
            bias: swapped.bias.map(Strided::from).unwrap_or_default(),
            groups: groups.as_ref().map(|(view, _)| *view).unwrap_or_default(),
        };
        let launch = Launch {
            cluster: kernel.tiling.k_splits,
            shared_bytes: kernel.shared_bytes(),
            ..Launch::new(blocks, kernel.threads(), settings)
        };
        // SAFETY: the parameters describe validated views, and copies that outlive the kernel.
        unsafe { queue.launch(function, &launch, &parameters) }
    }
}
