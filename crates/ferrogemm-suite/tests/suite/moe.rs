//! The whole mixture-of-experts layer.

use ferrogemm::DType::{BF16, E4M3, F16, F32, I32, I64};
use ferrogemm::internals::{GemmPlan, KernelPath};
use ferrogemm::{DeviceSpec, Moe, Route, Stream};
use ferrogemm_suite::{
    Array, Data, Kind, Layout, Placed, Rng, Scaling, Target, Test, forcing, tests, tiled_plans,
};

use crate::FLOATS;
use crate::faults::{assert_blames, assert_lacks_kernel, copy};
use crate::kernels::assert_compiles_cleanly;
use crate::moe_case::Case;

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => gate_orders, gaussian_data, random_sizes_and_strides, many_slots, wide_rows,
            foreign_ids_add_nothing, nan_stays_in_its_expert_and_token, empty_layers, results_repeat,
            bad_layers_are_refused;
        Kind::KERNELS => every_fused_tiling, gathered_rows_fill_tall_tiles, few_tokens_of_any_type;
        &[Kind::Cpu] => kernels_compile_cleanly, all_tiles_sum_in_one_order;
        &[Kind::Gpu] => many_tiles_agree_in_every_chain;
    ];
    let captures = tests![&[Kind::Gpu] => a_graph_follows_new_routing];
    tests.extend(captures.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

fn small() -> Case {
    Case::new([21, 3, 5], [256, 256])
}

fn gate_orders(target: &Target) {
    let cases = [false, true].map(|up_first| Case { up_first, ..small() }.in_every_chain());
    target.each_or_half(cases.into_iter().flatten(), Case::check);
}

fn gaussian_data(target: &Target) {
    let case = Case { data: Data::Gaussian, tokens: 40, ..small() };
    let cases =
        [case, Case { limit: Some(0.75), up_first: true, ..case }].map(Case::in_every_chain);
    let ragged = Case { hidden: 103, intermediate: 77, limit: Some(1.0), ..case };
    target.each_or_half(cases.into_iter().flatten().chain([ragged]), Case::check);
}

fn random_sizes_and_strides(target: &Target) {
    let cases = (0..if target.kind == Kind::Sim { 8 } else { 24 }).map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        let counts = [rng.usize(1..50), rng.usize(1..7), rng.usize(1..6)];
        let step = [1, 8, 128][seed as usize % 3];
        let sizes =
            [rng.usize(128..300), rng.usize(1..200)].map(|size| size.next_multiple_of(step));
        let first_expert = rng.usize(..3);
        let (tokens, ids) = ([BF16, E4M3, F16, F32][seed as usize % 4], [I32, I64][rng.usize(..2)]);
        Case {
            first_expert,
            total_experts: first_expert + counts[2] + rng.usize(..3),
            types: [tokens, ids, FLOATS[rng.usize(..3)], FLOATS[rng.usize(..3)]],
            layouts: [(); 4].map(|()| Layout::random(rng)),
            expert_layout: Layout::random(rng),
            expert_scaling: Scaling::ALL[rng.usize(..4)],
            up_first: rng.bool(),
            seed,
            ..Case::new(counts, sizes)
        }
    });
    target.each(cases, Case::check);
}

/// On both sides of the size up to which the gather sorts, and with more than one sorting block.
fn many_slots(target: &Target) {
    let cases = [[32, 32, 33], [147, 7, 70], [300, 8, 3]].map(|counts| Case {
        first_expert: 2,
        total_experts: 4 * counts[2],
        ..Case::new(counts, [128, 128])
    });
    target.each(cases, Case::check);
}

/// Rows that take a block several passes, or that several blocks share.
fn wide_rows(target: &Target) {
    let fp8 = Case { types: [E4M3, I64, BF16, F32], ..Case::new([2, 2, 1], [8448, 16]) };
    let cases = [Case::new([70, 2, 1], [9232, 8]), fp8, Case::new([2, 9, 2], [128, 1160])];
    target.each(cases, Case::check);
}

/// Enough for every multiprocessor, which is too much for the oracle.
fn many_tiles_agree_in_every_chain(target: &Target) {
    let cases = Case::new([1500, 8, 6], [256, 512]).in_every_chain();
    let [fused, others @ ..] = cases.map(|case| case.generate().place(&target.stream).run());
    assert!(fused.values.iter().all(|value| value.is_finite()));
    others.iter().for_each(|other| other.assert_equals(&fused));
}

fn foreign_ids_add_nothing(target: &Target) {
    let case =
        |id| Case { first_expert: 4, total_experts: 16, types: [BF16, id, F32, BF16], ..small() };
    target.each([I32, I64].into_iter().flat_map(|id| case(id).in_every_chain()), |target, case| {
        let (id, mut layer) = (case.types[1], case.generate());
        let far = if id == I64 { 2_f64.powi(32) + 4.0 } else { i32::MAX.into() };
        let least = -(2_f64.powi(8 * id.size() as i32 - 1));
        for (slot, id) in [-1.0, 3.0, 9.0, 4.0, far, 8.0, 16.0, least, 4.0].into_iter().enumerate()
        {
            layer.ids.values[slot] = id;
            if !(4.0..9.0).contains(&id) {
                layer.weights.values[slot] = f64::NAN;
            }
        }
        layer.x.values.values[0] = f64::NAN;
        let found = layer.place(&target.stream).run();
        layer.check(&found);
        assert!(found.row(0, 0).iter().all(|&value| value == 0.0));
        assert!(found.row(0, 1).iter().any(|&value| value != 0.0));
    });
}

fn nan_stays_in_its_expert_and_token(target: &Target) {
    target.each(Case { limit: Some(65536.0), ..small() }.in_every_chain(), |target, case| {
        let mut layer = case.generate();
        let unused = 2;
        layer.ids.values.iter_mut().filter(|id| **id == unused as f64).for_each(|id| *id = 0.0);
        for factor in [&mut layer.gate_up, &mut layer.down] {
            for array in [&mut factor.values, factor.scales.as_mut().unwrap()] {
                let len = array.values.len() / case.experts;
                array.values[unused * len..][..len].fill(f64::NAN);
            }
        }
        layer.x.values.values[5 * case.hidden + 200] = f64::NAN;
        let found = layer.place(&target.stream).run();
        layer.check(&found);
        assert_eq!(found.values.iter().filter(|value| value.is_nan()).count(), case.hidden);
    });
}

fn empty_layers(target: &Target) {
    let case = Case { data: Data::Gaussian, ..small() };
    let cases = [
        Case { tokens: 0, ..case },
        Case { top_k: 0, ..case },
        Case { experts: 0, ..case },
        Case { hidden: 0, ..case },
        Case { intermediate: 0, ..case },
    ];
    target.each(cases, Case::check);
    for case in small().in_every_chain() {
        let mut layer = case.generate();
        layer.ids.values.fill(-1.0);
        layer.check(&layer.place(&target.stream).run());
    }
}

/// The order of an expert's rows may change from run to run.
fn results_repeat(target: &Target) {
    let (runs, tokens) = if target.kind == Kind::Gpu { (30, 600) } else { (2, 50) };
    let case = Case { data: Data::Gaussian, tokens, types: [BF16, I32, F32, F32], ..small() };
    target.each(case.in_every_chain(), |target, case| {
        let placed = case.generate().place(&target.stream);
        let first = placed.run();
        (0..runs).for_each(|_| placed.run().assert_equals(&first));
    });
}

/// Experts have several tiles each way, and an odd number across.
pub fn tiled(device: &DeviceSpec) -> (Case, Vec<GemmPlan>) {
    let case = Case { chain: Some("fused"), ..Case::new([150, 2, 2], [272, 384]) };
    let placed = case.generate().place(&Stream::cpu());
    let settings = Stream::cpu().settings();
    (case, tiled_plans(&placed.moe(), device, settings, &placed.new_output().tensor()))
}

pub fn every_fused_tiling(target: &Target) {
    let (case, plans) = tiled(target.gpu.as_ref().unwrap().spec());
    if target.is_portable() {
        return Case::check(target, &case);
    }
    for &cluster in target.clusters() {
        assert!(plans.iter().any(|plan| plan.tiling.cluster == cluster));
    }
    target.each(plans.iter().map(|plan| plan.tiling).enumerate(), |target, &(index, tiling)| {
        let mut settings = target.stream.settings();
        settings.force(Some(tiling));
        settings.sm_limit = Some(4);
        let layer = Case { up_first: index % 2 == 1, ..case }.generate();
        layer.check(&layer.place(&target.stream.clone().with_settings(settings)).run());
    });
}

/// Groups on both sides of each batch of 32 rows, with more of K than the stages hold.
fn gathered_rows_fill_tall_tiles(target: &Target) {
    let tilings: &[_] = match target.path() {
        Some(KernelPath::Hopper) => &[None, Some("128x256"), Some("128x256_sharedcols")],
        _ => &[None],
    };
    target.each(tilings.iter().enumerate(), |target, &(index, tiling)| {
        let types = [[BF16, E4M3][index % 2], I32, F32, BF16];
        let mut layer =
            Case { chain: Some("gathering"), types, ..Case::new([97, 2, 3], [768, 128]) }
                .generate();
        let expert_of = |slot: usize| [32, 65].iter().filter(|&&end| slot * 7 % 194 >= end).count();
        layer.ids = Array::from_fn(I32, &[97, 2], |slot| expert_of(slot) as f64);
        layer.check(&layer.place(&forcing(&target.stream, *tiling)).run());
    });
}

/// They take the short chain, where there is one and their ids are evenly spaced.
fn few_tokens_of_any_type(target: &Target) {
    let case = |counts, token, id| Case {
        first_expert: 3,
        total_experts: 40,
        types: [token, id, F32, F32],
        ..Case::new(counts, [272, 144])
    };
    let cases = [
        case([1, 8, 30], BF16, I32),
        // One expert has more rows than a tile.
        Case::new([1, 20, 1], [272, 144]),
        Case { up_first: true, expert_scaling: Scaling::Row, ..case([2, 4, 30], F16, I64) },
        Case { layouts: [Layout::PADDED_ROWS; 4], ..case([3, 1, 30], F32, I64) },
        Case { layouts: [Layout::PADDED_ROWS; 4], ..case([2, 3, 30], BF16, I32) },
        Case { data: Data::Gaussian, limit: Some(0.75), ..case([1, 6, 30], BF16, I32) },
    ];
    target.each(cases, Case::check);
}

/// Else a token's bits would depend on the row that the sort happened to give it.
fn all_tiles_sum_in_one_order(_: &Target) {
    let placed = Case::new([200, 2, 2], [2048, 128]).generate().place(&Stream::cpu());
    let (device, out) = (DeviceSpec::named("h100").unwrap(), placed.new_output());
    let plans = tiled_plans(&placed.moe(), &device, Stream::cpu().settings(), &out.tensor());
    assert!(!plans.is_empty() && plans.iter().all(|plan| !plan.tiling.splits_tail));
}

fn kernels_compile_cleanly(target: &Target) {
    target.each(tiled(&DeviceSpec::named("h100").unwrap()).1, |_, plan| {
        assert_compiles_cleanly(&plan.kernel)
    });
}

fn a_graph_follows_new_routing(target: &Target) {
    let stream = &target.stream;
    for case in
        [small(), Case { tokens: 400, ..small() }].into_iter().flat_map(Case::in_every_chain)
    {
        let mut layer = case.generate();
        let mut placed = layer.place(stream);
        let shape = [case.tokens, case.experts];
        let (mut logits, mut out) =
            (Placed::blank(stream, F32, &shape, Layout::ROWS), placed.new_output());
        placed.ids = Placed::output(stream, &layer.ids, Layout::ROWS);
        placed.weights = Placed::output(stream, &layer.weights, Layout::ROWS);
        let mut graph = stream
            .capture(|stream| {
                Route::softmax(logits.tensor()).run(
                    stream,
                    placed.ids.tensor_mut(),
                    placed.weights.tensor_mut(),
                )?;
                placed.moe().run(stream, out.tensor_mut())
            })
            .unwrap();
        for (seed, skew) in [(1, 0.0), (2, 9.0)] {
            let noise = Array::random(F32, &shape, Data::Gaussian, &mut Rng::with_seed(seed));
            let skewed = Array::from_fn(F32, &shape, |at| {
                noise.values[at] + skew * (at % case.experts / 2) as f64
            });
            let skewed = Placed::input(stream, &skewed, Layout::ROWS);
            copy(stream, skewed.tensor(), logits.tensor_mut());
            graph.replay().unwrap();
            let ids = placed.ids.read();
            assert_ne!(ids, layer.ids);
            (layer.ids, layer.weights) = (ids, placed.weights.read());
            layer.check(&out.read());
        }
    }
}

fn bad_layers_are_refused(target: &Target) {
    let (stream, layer) = (&target.stream, small().generate());
    let placed = layer.place(stream);
    let other = Case::new([20, 33, 4], [128, 64]).generate().place(stream);
    let (x, ids, weights) = (placed.x.operand(), placed.ids.tensor(), placed.weights.tensor());
    let (gate_up, down) = (placed.gate_up.operand(), placed.down.operand());
    let too_many = Placed::blank(stream, I32, &[21, 33], Layout::ROWS);
    let calls = [
        ("tokens", Moe::new(gate_up, ids, weights, gate_up, down)),
        ("ids", Moe::new(x, weights, weights, gate_up, down)),
        ("ids", Moe::new(x, other.ids.tensor(), weights, gate_up, down)),
        ("ids", Moe::new(x, too_many.tensor(), weights, gate_up, down)),
        ("weights", Moe::new(x, ids, other.weights.tensor(), gate_up, down)),
        ("gate_up", Moe::new(x, ids, weights, gate_up.t(), down)),
        (
            "gate_up's scales",
            Moe::new(x, ids, weights, placed.gate_up.values.tensor().into(), down),
        ),
        ("down", Moe::new(x, ids, weights, gate_up, other.down.operand())),
        ("first_expert", placed.moe().first_expert(usize::MAX)),
        ("total_experts", placed.moe().first_expert(1)),
        ("clamp", placed.moe().clamp(0.0)),
        ("clamp", placed.moe().clamp(f32::NAN)),
    ];
    let mut out = placed.new_output();
    for (name, moe) in calls {
        assert_blames(moe.run(stream, out.tensor_mut()), name);
    }
    let plain = Placed::blank(stream, F32, placed.down.values.tensor().shape(), Layout::ROWS);
    let unquantized = Moe::new(x, ids, weights, gate_up, plain.tensor().into());
    assert_lacks_kernel(unquantized.run(stream, out.tensor_mut()), "down");
    assert_blames(placed.moe().run(stream, other.new_output().tensor_mut()), "out");
    out.read().assert_equals(&out.initial);
    layer.check(&placed.run());
}
