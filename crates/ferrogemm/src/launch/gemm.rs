//! Binds a product's addresses to its plan and launches it.

use super::repack::repack;
use super::{microscaled, tma};
use crate::cuda::driver::{Function, Launch};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::KernelSpec;
use crate::ops::gemm::Product;
use crate::ops::matrices::Matrices;
use crate::ops::operand::{Factor, values_per_element};
use crate::plan::gemm::GemmPlan;
use crate::plan::gemm::blackwell::BlackwellKernel;
use crate::plan::gemm::epilogue::{Epilogue, WARP_ROWS};
use crate::plan::gemm::kernel::GemmKernel;
use crate::plan::gemm::locality::OperandReuse;
use crate::plan::gemm::parameters::{Extents, OperandHints, Parameters};
use crate::plan::gemm::paths::PathKernel;
use crate::plan::gemm::problem::{Addend, LINE_BYTES, Problem, Resources, Schedule, Side};
use crate::plan::gemm::tiling::Cluster;
use crate::plan::path::KernelPath;
use crate::plan::plain_map::PlainMap;
use crate::plan::strided::Strided;
use crate::{DType, Result, Settings};

/// Whether the tensor cores can read the operand as it lies, with M or N contiguous. Before
/// Blackwell only the 16-bit instructions can, and none can for FP4.
fn is_transposable(values: &Matrices, len: usize, k: usize, path: KernelPath) -> bool {
    (values.dtype.size() == 2 || (path == KernelPath::Blackwell && values.dtype != DType::U8))
        && !tma::is_addressable(values, len, k)
        && tma::is_addressable(&values.transposed(), k, len)
}

pub(crate) fn problem(product: &Product, path: KernelPath) -> Problem {
    let &Product { m, n, k, out, .. } = product;
    let (input, [of_a, of_b]) = match microscaled::describe(product, path) {
        Some((input, sides)) => (input, sides.map(Some)),
        None => (product.a.values.dtype, [None; 2]),
    };
    let side = |factor: &Factor, len: usize, has_output_lines, microscales| Side {
        len: len as u32,
        is_k_major: !is_transposable(&factor.values, len, k, path),
        // A single row fits either kind, and this way shares its kernel with two rows.
        has_row_scales: factor.scales.is_some_and(|scales| scales.rows_per_scale == 1 || len == 1),
        has_output_lines,
        microscales,
    };
    Problem {
        schedule: Schedule::Dense,
        batch: product.batch as u32,
        a: side(&product.a, m, tma::is_storable(&out.transposed(), n, m), of_a),
        b: side(&product.b, n, tma::is_storable(&out, m, n), of_b),
        k: k as u32,
        input,
        output: out.dtype,
        addend: match product.c {
            None => Addend::None,
            Some(c) if c == out => Addend::Output,
            Some(c) => Addend::Other(c.dtype),
        },
        bias: product.bias.map(|bias| bias.dtype),
        is_gated: false,
    }
}

pub(crate) fn gemm(queue: &Queue, settings: Settings, product: &Product) -> Result<()> {
    let problem = problem(product, KernelPath::of(queue.gpu.spec(), &settings));
    // SAFETY: the dense schedule needs no further parameters.
    unsafe { Prepared::new(queue, settings, product, &problem)?.launch() }
}

/// A product that is ready to launch, but for what its schedule reads.
pub(crate) struct Prepared<'q> {
    queue: &'q Queue,
    function: Function,
    launch: Launch,
    pub parameters: Parameters,
    /// Whether the parameters' A is the product's B.
    pub is_swapped: bool,
    /// Whether the parameters hold a [`PlainMap`] in place of each tensor map.
    pub has_plain_maps: bool,
    _repacked: [[Option<Scratch<'q>>; 2]; 2],
}

impl<'q> Prepared<'q> {
    /// Plans, compiles, and enqueues copies of the operands that the copy engine cannot address.
    pub fn new(
        queue: &'q Queue,
        settings: Settings,
        product: &Product,
        problem: &Problem,
    ) -> Result<Self> {
        let resources = Resources::new(queue.gpu.spec(), &settings)?;
        let plan = GemmPlan::choose(problem, &resources, settings.tiling)?;
        let function = queue.gpu.function(&plan.kernel)?;

        let mut product = *product;
        let Product { batch, m, n, k, a, b, .. } = &mut product;
        let _repacked = [
            make_addressable(queue, settings, a, [*batch, *m, *k], problem.a, problem.input)?,
            make_addressable(queue, settings, b, [*batch, *n, *k], problem.b, problem.input)?,
        ];
        if plan.tiling.is_swapped {
            product = product.transposed();
        }

        let launch = Launch {
            grid: [plan.blocks, 1, 1],
            threads: plan.kernel.threads(),
            cluster: plan.tiling.cluster.size(),
            shared_bytes: plan.kernel.shared_bytes(),
            dependent: settings.dependent_launch,
        };
        let parameters = parameters(queue, &product, problem, &plan)?;
        Ok(Self {
            queue,
            function,
            launch,
            parameters,
            is_swapped: plan.tiling.is_swapped,
            has_plain_maps: matches!(plan.kernel, PathKernel::Portable(_)),
            _repacked,
        })
    }

    /// # Safety
    /// The parameters that the problem's schedule reads must have been filled in.
    pub unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the other parameters describe validated views, and copies that outlive the kernel.
        unsafe { self.queue.launch(self.function, &self.launch, &self.parameters) }
    }
}

/// Copies those of a factor's values and scales that the kernel cannot read as they lie.
fn make_addressable<'q>(
    queue: &'q Queue,
    settings: Settings,
    Factor { values, scales }: &mut Factor,
    shape @ [batch, len, k]: [usize; 3],
    side: Side,
    input: DType,
) -> Result<[Option<Scratch<'q>>; 2]> {
    let mut copies = [None, None];
    let cols = k / values_per_element(values.dtype);
    let is_addressable = match is_padded(values, input) {
        true => tma::is_paddable(values, len, cols),
        false => tma::is_addressable(values, len, cols),
    };
    if k > 0 && side.is_k_major && !is_addressable {
        let (scratch, copy) = repack(queue, settings, *values, [batch, len, cols])?;
        (copies[0], *values) = (Some(scratch), copy);
    }
    if let Some(scales) = scales.as_mut().filter(|_| side.microscales.is_some()) {
        copies[1] = microscaled::make_words(queue, settings, scales, shape)?;
    }
    Ok(copies)
}

/// Whether these are FP4 values that take a byte each in shared memory.
fn is_padded(values: &Matrices, input: DType) -> bool {
    values.dtype == DType::U8 && input != DType::U8
}

/// How a kernel finds its operands and its output.
#[derive(Default)]
struct Maps {
    a_map: TensorMap,
    b_map: TensorMap,
    edges: [Edge; 2],
    out_map: TensorMap,
    stage_bytes: u32,
}

/// A shorter box for an operand's last tile. The copy engine takes five times as long to fill a
/// line past the end with zeros as to fetch one.
#[derive(Default)]
struct Edge {
    map: TensorMap,
    /// Of the usual box, and of this one.
    box_lines: u32,
    lines: u32,
}

fn maps(queue: &Queue, product: &Product, problem: &Problem, plan: &GemmPlan) -> Result<Maps> {
    match &plan.kernel {
        PathKernel::Hopper(kernel) => hopper_maps(queue, product, problem, kernel),
        PathKernel::Blackwell(kernel) => blackwell_maps(queue, product, problem, plan, kernel),
        PathKernel::Portable(kernel) => {
            let map = |values: &Matrices, len, is_k_major| match is_k_major {
                true => PlainMap::encode(values, len, product.k),
                false => PlainMap::encode(&values.transposed(), product.k, len),
            };
            Ok(Maps {
                a_map: map(&product.a.values, product.m, kernel.a_is_k_major),
                b_map: map(&product.b.values, product.n, kernel.b_is_k_major),
                ..Maps::default()
            })
        }
    }
}

fn hopper_maps(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    kernel: &GemmKernel,
) -> Result<Maps> {
    let (tiling, &Product { batch, m, n, k, .. }) = (&kernel.tiling, product);

    // Returns the maps, and the bytes that they bring to a stage of a whole tile.
    let operand = |values: &Matrices, len: usize, is_b: bool| -> Result<_> {
        let (extent, is_k_major, sharing) = match is_b {
            false => (tiling.rows(), kernel.a_is_k_major, Cluster::SharedRows),
            true => (tiling.cols, kernel.b_is_k_major, Cluster::SharedCols),
        };
        let sharers = 1 + u32::from(tiling.cluster == sharing);
        if k == 0 {
            return Ok(Default::default());
        } else if !is_k_major {
            let (transposed, shape) = (&values.transposed(), [batch, k, len]);
            let map = tma::encode(queue, transposed, shape, 64 / sharers, LINE_BYTES)?;
            return Ok((map, Edge::default(), extent * LINE_BYTES));
        }
        let boxes = if is_b && problem.is_gated { 2 } else { 1 };
        let box_lines = (extent / boxes / sharers).min(len as u32);
        let encode = |lines| tma::encode(queue, values, [batch, len, k], lines, LINE_BYTES);
        let lines = match problem.schedule {
            _ if boxes > 1 => None,
            // Groups of K have maps of their own.
            Schedule::KGroups => None,
            // A group may end anywhere.
            Schedule::RowGroups if is_b == tiling.is_swapped => Some(box_lines / 2),
            Schedule::Dense | Schedule::RowGroups => Some(len as u32 % box_lines),
        };
        let edge = match lines {
            None => Edge::default(),
            Some(0) => Edge { box_lines, ..Edge::default() },
            Some(lines) => Edge { map: encode(lines)?, box_lines, lines },
        };
        Ok((encode(box_lines)?, edge, boxes * sharers * box_lines * LINE_BYTES))
    };
    let (a_map, a_edge, a_bytes) = operand(&product.a.values, m, false)?;
    let (b_map, b_edge, b_bytes) = operand(&product.b.values, n, true)?;
    let out_map = output_map(queue, product, kernel.epilogue)?;
    Ok(Maps { a_map, b_map, edges: [a_edge, b_edge], out_map, stage_bytes: a_bytes + b_bytes })
}

fn blackwell_maps(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    plan: &GemmPlan,
    kernel: &BlackwellKernel,
) -> Result<Maps> {
    let &Product { batch, m, n, k, .. } = product;
    let (a, b) = problem.sides(plan.tiling.is_swapped);
    // Returns the map, and the bytes that its boxes count on a stage's barrier, without padding.
    let operand_map = |values: &Matrices, len: usize, side: Side, extent: u32, boxes: u32| {
        let lines = if side.is_k_major { extent.min(len as u32) } else { extent };
        let shape = [batch, len, k / values_per_element(values.dtype)];
        let is_padded = is_padded(values, problem.input);
        let map = match side.is_k_major {
            _ if k == 0 => TensorMap::default(),
            true if is_padded => tma::encode_padded_fp4(queue, values, shape, lines)?,
            true => tma::encode(queue, values, shape, lines / boxes, LINE_BYTES)?,
            false => {
                let square = LINE_BYTES / values.dtype.size() as u32;
                tma::encode(queue, &values.transposed(), [batch, k, len], square, LINE_BYTES)?
            }
        };
        Result::Ok((map, lines * LINE_BYTES / (1 + u32::from(is_padded))))
    };
    let b_boxes = if problem.is_gated { 2 * kernel.own_cols() / plan.tiling.cols } else { 1 };
    let (a_map, a_bytes) = operand_map(&product.a.values, m, a, plan.tiling.rows(), 1)?;
    let (b_map, b_bytes) = operand_map(&product.b.values, n, b, kernel.own_cols(), b_boxes)?;
    let out_map = output_map(queue, product, kernel.epilogue)?;
    Ok(Maps { a_map, b_map, out_map, stage_bytes: a_bytes + b_bytes, ..Maps::default() })
}

fn output_map(queue: &Queue, product: &Product, epilogue: Epilogue) -> Result<TensorMap> {
    let &Product { batch, m, n, .. } = product;
    match epilogue.chunk_row_bytes() {
        0 => Ok(TensorMap::default()),
        row_bytes => tma::encode(queue, &product.out, [batch, m, n], WARP_ROWS, row_bytes),
    }
}

fn parameters(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    plan: &GemmPlan,
) -> Result<Parameters> {
    let &Product { batch, m, n, .. } = product;
    let Maps { a_map, b_map, edges: [a_edge, b_edge], out_map, stage_bytes } =
        maps(queue, product, problem, plan)?;
    let hints = |values: &Matrices, reuse: OperandReuse, edge: &Edge| OperandHints {
        has_batch: u32::from(values.batch_stride != 0),
        is_read_once: u32::from(reuse.is_read_once),
        prefetch_stages: reuse.prefetch_stages as i32,
        box_lines: edge.box_lines as i32,
        edge_lines: edge.lines as i32,
    };
    let scales = |factor: &Factor| {
        factor.scales.map(|scales| Strided::from(scales.entries)).unwrap_or_default()
    };
    Ok(Parameters {
        a_map,
        b_map,
        a_edge_map: a_edge.map,
        b_edge_map: b_edge.map,
        out_map,
        extents: Extents {
            batch: batch as i32,
            rows: m as i32,
            cols: n as i32,
            k_stages: problem.k_stages() as i32,
            band_height: plan.locality.band_height,
        },
        a: hints(&product.a.values, plan.locality.a, &a_edge),
        b: hints(&product.b.values, plan.locality.b, &b_edge),
        groups: Default::default(),
        gating: Default::default(),
        out_scales: Default::default(),
        k_groups: 0,
        k: product.k as u32,
        stage_bytes,
        alpha: product.alpha,
        a_scales: scales(&product.a),
        b_scales: scales(&product.b),
        out: product.out.into(),
        c: product.c.map(Strided::from).unwrap_or_default(),
        bias: product.bias.map(Strided::from).unwrap_or_default(),
    })
}
