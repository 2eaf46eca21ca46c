//! Products whose K comes in groups. Values outside the groups, and spare scales, always hold NaN.

use std::ops::Range;

use ferrogemm::DType::{self, BF16, E4M3, F16, F32, I32, I64};
use ferrogemm::internals::{GemmPlan, Tiling};
use ferrogemm::{Block, DeviceSpec, KGroupedGemm, KGroups, Operand, Quantize, Stream, Tensor};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{
    Addend, Array, Case, Data, Factor, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target,
    Test, tests, tiled_plans,
};

use crate::grouping::{self, Trial, window};
use crate::kernels::assert_compiles_cleanly;

const TN: [Layout; 2] = [Layout::PADDED_COLUMNS; 2];

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => tiles_stay_in_their_groups, every_form_and_layout, every_addend,
            entries_out_of_range, many_groups, empty_axes, bits_repeat, random_groups,
            groups_far_apart;
        &[Kind::Cpu] => kernels_compile_cleanly;
        Kind::KERNELS => every_kind_of_tiling, maps_are_never_stale;
    ];
    let captures = tests![Kind::KERNELS => a_graph_follows_new_groups];
    tests.extend(captures.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Sizes(usize),
    Offsets,
    Ends(usize),
}

#[derive(Clone, Debug)]
struct Grouped {
    /// Its K is that of the whole operands.
    case: Case,
    form: Form,
    entries: Vec<i32>,
    indices: DType,
    /// What the entries must be read as.
    spans: Vec<Range<usize>>,
    is_packed: [bool; 2],
    /// Blocks of scales beyond those that the groups need.
    spare_blocks: usize,
    /// Ones under scales of one.
    is_constant: bool,
    tiling: Option<Tiling>,
}

/// Both factors as `[rows, K]`, and what is added.
struct Inputs {
    factors: [Factor; 2],
    c: Array,
}

struct PlacedInputs {
    factors: [PlacedFactor; 2],
    c: Option<Placed>,
}

impl Grouped {
    /// Groups of these sizes, with a dead tail.
    fn new(case: Case, form: Form, sizes: &[usize]) -> Self {
        let spans = match form {
            Form::Sizes(alignment) | Form::Ends(alignment) => grouping::spans(0, sizes, alignment),
            Form::Offsets => grouping::spans(3, sizes, 1),
        };
        let k = (spans.last().map_or(0, |span| span.end) + 1).next_multiple_of(16);
        Self::at(Case { k, ..case }, form, &spans)
    }

    fn at(case: Case, form: Form, spans: &[Range<usize>]) -> Self {
        let ends = spans.iter().map(|span| span.end as i32);
        let entries = match form {
            Form::Sizes(_) => spans.iter().map(|span| span.len() as i32).collect(),
            Form::Offsets => [spans[0].start as i32].into_iter().chain(ends).collect(),
            Form::Ends(_) => ends.collect(),
        };
        let needed: usize = spans.iter().map(|span| span.len().div_ceil(128)).sum();
        Self {
            case,
            form,
            entries,
            indices: I32,
            spans: spans.to_vec(),
            is_packed: [false; 2],
            spare_blocks: case.k.div_ceil(128).saturating_sub(needed),
            is_constant: false,
            tiling: None,
        }
    }

    fn packed(self) -> Self {
        Self { is_packed: [true; 2], ..self }
    }

    /// Each group's blocks of scales.
    fn blocks(&self) -> Vec<Range<usize>> {
        let counts: Vec<_> = self.spans.iter().map(|span| span.len().div_ceil(128)).collect();
        grouping::spans(0, &counts, 1)
    }

    fn generate(&self) -> Inputs {
        let Case { m, n, k, input, output, scalings, data, seed, addend, .. } = self.case;
        let rng = &mut Rng::with_seed(seed);
        let used_blocks = self.blocks().last().map_or(0, |blocks| blocks.end);
        let blocks = used_blocks + self.spare_blocks;
        let is_live: Vec<_> =
            (0..k).map(|at| self.spans.iter().any(|span| span.contains(&at))).collect();
        let factors = [(m, scalings[0]), (n, scalings[1])].map(|(rows, scaling)| {
            let mut values = Array::random(input, &[rows, k], data, rng);
            let mut scales =
                Factor::random(input, &[rows, blocks * 128], scaling, data, rng).scales;
            if self.is_constant {
                scales.iter_mut().chain([&mut values]).for_each(|array| array.values.fill(1.0));
            }
            let dead = values.values.iter_mut().enumerate().filter(|(at, _)| !is_live[at % k]);
            dead.for_each(|(_, value)| *value = f64::NAN);
            if let (Some(scales), Scaling::Token | Scaling::Block) = (&mut scales, scaling) {
                let spare = scales
                    .values
                    .iter_mut()
                    .enumerate()
                    .filter(|(at, _)| at % blocks >= used_blocks);
                spare.for_each(|(_, scale)| *scale = f64::NAN);
            }
            Factor { values, scales }
        });
        let shape = [self.spans.len(), m, n];
        let c = match addend {
            Addend::None => Array::filled(output, &shape, 0.0),
            Addend::Output => Array::random(output, &shape, data, rng),
            Addend::Separate(dtype, _) => Array::random(dtype, &shape, data, rng),
        };
        Inputs { factors, c }
    }

    /// The groups' blocks end to end, each as wide as the group and its padding.
    fn pack(&self, values: &Array) -> Array {
        let [_, rows, k] = values.extents();
        let (Form::Sizes(alignment) | Form::Ends(alignment)) = self.form else {
            return Self { form: Form::Ends(1), ..self.clone() }.pack(values);
        };
        let mut packed = Array::filled(values.dtype, &[rows * k], f64::NAN);
        for span in &self.spans {
            let block =
                window(values, 0, 0..rows, span.start..span.end.next_multiple_of(alignment).min(k));
            packed.values[span.start * rows..][..block.values.len()].copy_from_slice(&block.values);
        }
        packed
    }

    fn place(&self, stream: &Stream, inputs: &Inputs) -> (PlacedInputs, Placed) {
        let Case { layouts, scale_layouts, output, out_layout, addend, .. } = self.case;
        let factors = [0, 1].map(|at| {
            let (mut factor, mut layout) = (inputs.factors[at].clone(), layouts[at]);
            if self.is_packed[at] {
                factor.values = self.pack(&factor.values);
                layout.column_major = false;
            }
            PlacedFactor::new(stream, &factor, layout, scale_layouts[at])
        });
        let c = match addend {
            Addend::Separate(_, layout) => Some(Placed::input(stream, &inputs.c, layout)),
            _ => None,
        };
        let out = match addend {
            Addend::Output => Placed::output(stream, &inputs.c, out_layout),
            _ => Placed::blank(stream, output, &inputs.c.shape, out_layout),
        };
        (PlacedInputs { factors, c }, out)
    }

    fn gemm<'a>(&self, placed: &'a PlacedInputs, entries: Tensor<'a>) -> KGroupedGemm<'a> {
        let groups = match self.form {
            Form::Sizes(alignment) => KGroups::Sizes { sizes: entries, alignment },
            Form::Offsets => KGroups::Offsets(entries),
            Form::Ends(alignment) => KGroups::Ends { ends: entries, alignment },
        };
        let [a, b] = &placed.factors;
        let gemm = KGroupedGemm::new(a.operand(), b.operand().t(), groups);
        match &placed.c {
            Some(c) => gemm.c(c.tensor()),
            None if self.case.addend == Addend::Output => gemm.accumulate(),
            None => gemm,
        }
    }

    fn run(&self, target: &Target, inputs: &Inputs) -> Array {
        let stream = grouping::with_settings(&target.stream, &self.case, self.tiling);
        let (placed, mut out) = self.place(&stream, inputs);
        let entries = grouping::place_entries_as(
            self.indices,
            &stream,
            &self.entries,
            self.case.scale_layouts[0],
        );
        let result = self.gemm(&placed, entries.tensor()).run(&stream, out.tensor_mut());
        result.unwrap_or_else(|error| panic!("{error}"));
        out.read()
    }

    fn plans(&self, device: &DeviceSpec) -> Vec<GemmPlan> {
        let stream = grouping::with_settings(&Stream::cpu(), &self.case, None);
        let (placed, out) = self.place(&stream, &self.generate());
        let entries = grouping::place_entries(&stream, &self.entries, Layout::ROWS);
        let gemm = self.gemm(&placed, entries.tensor());
        tiled_plans(&gemm, device, stream.settings(), &out.tensor())
    }

    /// The output must be `c` plus `times` the products.
    fn check_output(&self, inputs: &Inputs, found: &Array, times: usize) {
        let Case { m, n, data, .. } = self.case;
        for (group, (span, blocks)) in self.spans.iter().zip(self.blocks()).enumerate() {
            let [a, b] = inputs.factors.each_ref().map(|Factor { values, scales }| Factor {
                values: window(values, 0, 0..values.shape[0], span.clone()),
                scales: scales.as_ref().map(|scales| match scales.extents() {
                    [.., 1] => scales.clone(),
                    [_, rows, _] => window(scales, 0, 0..rows, blocks.clone()),
                }),
            });
            Expected::product(&a, &b, times as f64, |[_, row, col]| inputs.c.row(group, row)[col])
                .check(&window(found, group, 0..m, 0..n), data);
        }
    }

    fn check(target: &Target, grouped: &Self) {
        let inputs = grouped.generate();
        grouped.check_output(&inputs, &grouped.run(target, &inputs), 1);
    }
}

/// A weight gradient. K is that of the whole operands, or is set by the groups.
fn fp8(shape: [usize; 3]) -> Case {
    Case {
        scalings: [Scaling::Token; 2],
        output: F32,
        addend: Addend::Output,
        ..Case::new(E4M3, shape)
    }
}

fn small(k: usize) -> Case {
    fp8([80, 144, k])
}

fn tiles_stay_in_their_groups(target: &Target) {
    // An odd number of tiles is what matters, and the simulator is slow.
    let [long, side] = if target.kind == Kind::Sim { [384, 384] } else { [3072, 1408] };
    let bf16 = Case { input: BF16, layouts: TN, ..fp8([side, side, 640]) };
    let all = [
        Grouped::at(fp8([192, long, 384]), Form::Sizes(1), &[0..128, 128..384]).packed(),
        Grouped::at(bf16, Form::Sizes(1), &[0..384, 384..640]),
    ];
    let constant = all.clone().map(|grouped| Grouped { is_constant: true, ..grouped });
    target.each_or_half(all.into_iter().chain(constant), Grouped::check);
}

/// The maps of the groups are copies of one whose tensor is over 128 KiB.
pub fn small_groups_of_large_operands(target: &Target) {
    let grouped = Grouped::at(fp8([144, 144, 1040]), Form::Sizes(1), &[0..1024, 1024..1040]);
    Grouped::check(target, &grouped);
}

fn every_form_and_layout(target: &Target) {
    let bf16 = Case { input: BF16, ..small(0) };
    let layouts = [
        (small(0), [true; 2]),
        (small(0), [false; 2]),
        (Case { layouts: TN, scale_layouts: [Layout::COLUMNS; 2], ..small(0) }, [false; 2]),
        (Case { layouts: [Layout::ODD_OFFSET, Layout::SPACED], ..small(0) }, [false, true]),
        (Case { layouts: TN, ..bf16 }, [false; 2]),
        (Case { layouts: [Layout { offset: 1, ..TN[0] }, Layout::ROWS], ..bf16 }, [false, true]),
    ];
    // Some groups can be read where they lie, and others cannot.
    let all = layouts.map(|(case, is_packed)| {
        [Form::Sizes(1), Form::Offsets, Form::Ends(32)]
            .map(|form| Grouped { is_packed, ..Grouped::new(case, form, &[144, 0, 7, 265, 32]) })
    });
    target.each_or_half(all.into_iter().flatten(), Grouped::check);
}

fn every_addend(target: &Target) {
    let separate = Addend::Separate(F32, Layout::COLUMNS);
    let all = [(F32, Addend::None), (F32, separate), (BF16, Addend::None), (BF16, Addend::Output)];
    let all = all.map(|(output, addend)| {
        Grouped::new(Case { output, addend, ..small(0) }, Form::Sizes(16), &[0, 130, 0]).packed()
    });
    target.each(all, Grouped::check);
}

fn entries_out_of_range(target: &Target) {
    let (least, most) = (i32::MIN, i32::MAX);
    let read_as = |form, entries: &[i32], spans: &[Range<usize>]| Grouped {
        entries: entries.to_vec(),
        ..Grouped::at(small(200), form, spans)
    };
    let all = [
        read_as(Form::Sizes(1), &[least, 9, most, most], &[0..0, 0..9, 9..200, 200..200]),
        read_as(Form::Sizes(1 << 30), &[5, most, most], &[0..5, 200..200, 200..200]),
        read_as(Form::Offsets, &[least, 9, 4, most], &[0..9, 9..9, 9..200]),
        read_as(Form::Offsets, &[most, 1, 2], &[200..200, 200..200]),
        read_as(Form::Ends(16), &[5, 9, most], &[0..5, 16..16, 16..200]),
    ];
    let packed = all.clone().map(Grouped::packed);
    let int64 = all.clone().map(|grouped| Grouped { indices: I64, ..grouped });
    // These groups would need four blocks of scales, and there are two.
    let cut = read_as(Form::Sizes(1), &[10, 180, 10], &[0..10, 10..138, 190..190]);
    target.each_or_half(all.into_iter().chain(packed).chain(int64).chain([cut]), Grouped::check);
}

fn many_groups(target: &Target) {
    let sizes: Vec<_> = (0..150).map(|group| group % 7 * 3).collect();
    let case = Case { layouts: TN, ..fp8([16, 32, 0]) };
    let all = [
        Grouped::new(case, Form::Offsets, &sizes),
        Grouped::new(case, Form::Sizes(16), &sizes).packed(),
    ];
    target.each(all, Grouped::check);
}

fn empty_axes(target: &Target) {
    let no_k =
        Grouped::at(Case { addend: Addend::None, ..small(0) }, Form::Sizes(1), &[0..0, 0..0]);
    let lines = Grouped::new(Case { input: F16, ..fp8([1, 1, 0]) }, Form::Sizes(8), &[1, 70]);
    let all = [
        Grouped { entries: vec![5, 5], ..no_k.clone() },
        no_k.packed(),
        lines.clone(),
        lines.packed(),
    ];
    target.each(all, Grouped::check);
    for grouped in [
        Grouped::new(small(0), Form::Ends(1), &[]),
        Grouped::new(fp8([0, 8, 0]), Form::Sizes(1), &[5, 7]).packed(),
    ] {
        assert!(grouped.run(target, &grouped.generate()).values.is_empty());
    }
}

/// Each item runs under its own order of warps.
fn bits_repeat(target: &Target) {
    let case = Case { data: Data::Gaussian, layouts: TN, ..small(0) };
    let grouped = Grouped::new(case, Form::Sizes(1), &[300, 131]);
    let inputs = grouped.generate();
    let first = grouped.run(target, &inputs);
    grouped.check_output(&inputs, &first, 1);
    target.each(0..3, |target, _| grouped.run(target, &inputs).assert_equals(&first));
}

/// The runs add up, exactly, so a single wrong one shows in the sum. They take turns with the
/// reverse order of groups, so a map that was left from the call before shows too.
fn maps_are_never_stale(target: &Target) {
    let (side, runs) = if target.kind == Kind::Gpu { (2048, 2000) } else { (128, 2) };
    let stream = &target.stream;
    let mut sides = [[256, 128, 128, 256], [128, 256, 256, 128]].map(|sizes| {
        let spans = grouping::spans(0, &sizes, 1);
        let grouped = Grouped::at(fp8([side, side, 768]), Form::Sizes(128), &spans).packed();
        let mut inputs = grouped.generate();
        // Whole numbers keep the sum exact.
        let scales = inputs.factors.iter_mut().flat_map(|factor| &mut factor.scales);
        scales.flat_map(|scales| &mut scales.values).for_each(|scale| *scale = scale.ceil());
        let entries = grouping::place_entries(stream, &grouped.entries, Layout::ROWS);
        (grouped.place(stream, &inputs), entries, grouped, inputs)
    });
    for _ in 0..runs {
        for ((placed, out), entries, grouped, _) in &mut sides {
            grouped.gemm(placed, entries.tensor()).run(stream, out.tensor_mut()).unwrap();
        }
    }
    for ((_, out), _, grouped, inputs) in &sides {
        grouped.check_output(inputs, &out.read(), runs);
    }
}

/// On a GPU `a` has 4 GiB, and its groups start at bytes 0, 2^31 and 2^32. It holds zeros, but for
/// a line of 448s at the end of each group. Read as `[K, M]`, it is copied as well.
fn groups_far_apart(target: &Target) {
    const LINE: usize = 128;
    let (m, long) = if target.kind == Kind::Gpu { (4096, 1 << 19) } else { (LINE, 256) };
    let (stream, sizes, k) = (&target.stream, [long, long, LINE], 2 * long + LINE);
    let filled = |dtype, shape: &[usize]| {
        Placed::input(stream, &Array::filled(dtype, shape, 1.0), Layout::ROWS)
    };
    let (line, b, one) = (filled(F32, &[1, LINE]), filled(E4M3, &[1, k]), filled(F32, &[]));
    let mut a = stream.zeros::<ferrogemm::E4M3>(m * k).unwrap();
    let mut scale = Placed::blank(stream, F32, &[1, 1], Layout::ROWS);
    for span in grouping::spans(0, &sizes, 1) {
        let end =
            a.tensor_mut(&[m * k]).unwrap().as_strided(span.end * m - LINE, &[1, LINE], &[LINE, 1]);
        Quantize::new(line.tensor(), Block::PerToken)
            .run(stream, end.unwrap(), scale.tensor_mut())
            .unwrap();
    }
    let sizes = grouping::place_entries(stream, &sizes.map(|size| size as i32), Layout::ROWS);
    let groups = KGroups::Sizes { sizes: sizes.tensor(), alignment: LINE };
    let packed = (a.tensor(&[m * k]).unwrap(), 1);
    for (a, rows_hit) in [packed, (a.tensor(&[k, m]).unwrap().t(), LINE)] {
        let [a, b] = [a, b.tensor().t()].map(|values| Operand::scaled(values, one.tensor()));
        let mut out = Placed::blank(stream, F32, &[3, m, 1], Layout::ROWS);
        KGroupedGemm::new(a, b, groups).run(stream, out.tensor_mut()).unwrap();
        let sum = |at| if at % m >= m - rows_hit { (448 * LINE / rows_hit) as f64 } else { 0.0 };
        out.read().assert_equals(&Array::from_fn(F32, &[3, m, 1], sum));
    }
}

fn random_groups(target: &Target) {
    let draw = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let input = [E4M3, E4M3, BF16][rng.usize(..3)];
        let [m, n] = [(); 2].map(|()| rng.usize(1..11) * [1, 16, 16][rng.usize(..3)]);
        let separate = Addend::Separate(BF16, Layout::random(rng));
        let case = Case {
            seed,
            output: crate::FLOATS[rng.usize(..3)],
            addend: [Addend::None, Addend::Output, separate][rng.usize(..3)],
            scalings: [(); 2].map(|()| Scaling::ALL[rng.usize(..4)]),
            layouts: [Layout::random(rng), Layout::random(rng)],
            scale_layouts: [Layout::random(rng), Layout::random(rng)],
            out_layout: Layout::random(rng),
            sm_limit: rng.bool().then(|| rng.u32(1..6)),
            dependent_launch: rng.bool(),
            ..Case::new(input, [m, n, 0])
        };
        let alignment = [1, 16, rng.usize(1..40)][rng.usize(..3)];
        let form = [Form::Sizes(alignment), Form::Offsets, Form::Ends(alignment)][rng.usize(..3)];
        let grouped = Grouped::new(case, form, &grouping::random_sizes(rng));
        let is_packed = [(); 2].map(|()| rng.u8(..3) == 0);
        Grouped { is_packed, spare_blocks: grouped.spare_blocks + rng.usize(..3), ..grouped }
    };
    let count = if target.kind == Kind::Cpu { 100 } else { 10 };
    target.each_or_half((0..count).map(draw), Grouped::check);
}

/// Ragged outputs under the largest tiles of each kind, with several groups for each block.
pub fn trials(device: &DeviceSpec) -> Vec<Trial> {
    let case = |m| Case { sm_limit: Some(4), ..fp8([m, 392, 0]) };
    let sizes = [530, 0, 37];
    let all = [
        Grouped::new(case(300), Form::Sizes(1), &sizes).packed(),
        Grouped::new(Case { input: BF16, layouts: TN, ..case(300) }, Form::Offsets, &sizes),
        Grouped {
            is_packed: [true, false],
            ..Grouped::new(Case { layouts: TN, ..case(48) }, Form::Ends(16), &sizes)
        },
    ];
    let with_plans = |grouped: Grouped| {
        let mut plans = grouping::largest_of_each_kind(grouped.plans(device));
        plans.retain(|plan| plan.tiling.is_swapped == (grouped.case.m < 128));
        plans.into_iter().map(move |plan| {
            let grouped = Grouped { tiling: Some(plan.tiling), ..grouped.clone() };
            Trial { plan, check: Box::new(move |target| Grouped::check(target, &grouped)) }
        })
    };
    all.into_iter().flat_map(with_plans).collect()
}

fn every_kind_of_tiling(target: &Target) {
    grouping::check_trials(target, trials);
}

fn kernels_compile_cleanly(target: &Target) {
    let trials = trials(&DeviceSpec::named("h100").unwrap());
    let spread = trials.iter().enumerate().filter(|(index, trial)| {
        let tiling = trial.plan.tiling;
        tiling.rows() * tiling.cols >= 128 * 192
            || index % 3 == 0
            || crate::kernels::takes_all_tilings()
    });
    target.each(spread, |_, (_, trial)| assert_compiles_cleanly(&trial.plan.kernel));
}

fn a_graph_follows_new_groups(target: &Target) {
    let case = Case { addend: Addend::None, layouts: TN, ..small(640) };
    let grouped = |sizes: &[i32]| {
        let sizes: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
        Grouped::at(case, Form::Sizes(1), &grouping::spans(0, &sizes, 1))
    };
    // These groups leave no value or scale dead, so their data serves them all.
    let full = grouped(&[128, 256, 256]);
    let inputs = full.generate();
    let (placed, mut out) = full.place(&target.stream, &inputs);
    grouping::replay_with_entries(
        target,
        &[[128, 256, 256], [0, 300, 7], [500, 0, 0]],
        &mut out,
        |stream, sizes, out| full.gemm(&placed, sizes).run(stream, out.tensor_mut()),
        |sizes, out| grouped(sizes).check_output(&inputs, &out.read(), 1),
    );
}
