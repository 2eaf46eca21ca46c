//! Breaks the real GEMM kernel in the ways that pipelines break, and checks that each shows.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ferrogemm::internals::{Swizzle, TensorMapSpec};
use ferrogemm::{DType, DeviceSpec, E4M3, Element, Gemm, Operand, Stream, bf16};
use ferrogemm_sim::{FaultKind, Simulator};

/// Ragged, with several tiles for each block and more of K than the stages hold.
const M: usize = 300;
const N: usize = 264;
const K: usize = 1536;

#[derive(Clone, Copy, Debug)]
enum Input {
    Fp8,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Right,
    Wrong,
    Fault(FaultKind),
}

/// Small integers, so that every order of summation gives the same bits.
fn pattern<T>(count: usize, value: impl Fn(f32) -> T) -> Vec<T> {
    (0..count as u32).map(|at| value((at.wrapping_mul(0x9e37_79b9) >> 29) as f32 - 4.0)).collect()
}

fn multiply<T: Element>(stream: &Stream, round: fn(f32) -> T) -> ferrogemm::Result<Vec<f32>> {
    let (a, b) = (stream.upload(&pattern(M * K, round))?, stream.upload(&pattern(N * K, round))?);
    let (a, b) = (a.tensor(&[M, K])?, b.tensor(&[N, K])?);
    let scales = |rows: usize| {
        stream.upload(&pattern(rows * K / 128, |step| if step < 0.0 { 1f32 } else { 2.0 }))
    };
    let (a_scales, b_scales) = (scales(M)?, scales(N.div_ceil(128))?);
    let gemm = match T::DTYPE {
        DType::E4M3 => Gemm::new(
            Operand::scaled(a, a_scales.tensor(&[M, K / 128])?),
            Operand::scaled(b, b_scales.tensor(&[N.div_ceil(128), K / 128])?).t(),
        ),
        _ => Gemm::new(a, b.t()),
    };
    let mut out = stream.zeros::<f32>(M * N)?;
    gemm.run(stream, out.tensor_mut(&[M, N])?)?;
    stream.download(&out)
}

fn run(input: Input, seed: u64, tamper: impl Fn(&Simulator)) -> Outcome {
    let on = |stream: &Stream| match input {
        Input::Fp8 => multiply(stream, E4M3::from_f32),
        Input::Bf16 => multiply(stream, bf16::from_f32),
    };
    let mut spec = DeviceSpec::named("h100").unwrap();
    spec.sm_count = 2;
    let simulator = Simulator::new(spec, seed);
    tamper(&simulator);
    static EXPECTED: [OnceLock<Vec<f32>>; 2] = [const { OnceLock::new() }; 2];
    match on(&simulator.gpu().default_stream()) {
        Ok(found)
            if found == *EXPECTED[input as usize].get_or_init(|| on(&Stream::cpu()).unwrap()) =>
        {
            Outcome::Right
        }
        Ok(_) => Outcome::Wrong,
        Err(error) => {
            eprintln!("{error}");
            Outcome::Fault(simulator.last_fault().expect("the simulator raised the error").kind())
        }
    }
}

/// Runs under two seeds with a fault that `plant` puts in, setting the flag when it does.
#[track_caller]
fn assert_shows(input: Input, accepted: &[Outcome], plant: impl Fn(&Simulator, Arc<AtomicBool>)) {
    for seed in 0..2 {
        let planted = Arc::new(AtomicBool::new(false));
        let outcome = run(input, seed, |simulator| plant(simulator, planted.clone()));
        assert!(
            planted.load(Ordering::Relaxed),
            "the {input:?} kernel has no place for this fault"
        );
        assert!(accepted.contains(&outcome), "{input:?}, seed {seed}: {outcome:?}");
    }
}

#[track_caller]
fn assert_ptx_edit_shows(input: Input, accepted: &[Outcome], edit: fn(&mut [String])) {
    assert_shows(input, accepted, |simulator, planted| {
        simulator.tamper_with_ptx(move |ptx| {
            let mut lines: Vec<String> = ptx.lines().map(String::from).collect();
            edit(&mut lines);
            planted.fetch_or(ptx.lines().ne(&lines), Ordering::Relaxed);
            lines.join("\n")
        });
    });
}

#[track_caller]
fn assert_map_edit_shows(input: Input, accepted: &[Outcome], edit: fn(&mut TensorMapSpec) -> bool) {
    assert_shows(input, accepted, |simulator, planted| {
        simulator.tamper_with_tensor_maps(move |map| {
            planted.fetch_or(edit(map), Ordering::Relaxed);
        });
    });
}

/// Replaces the statement that starts with `opcode`, if the line has one. `edit` gets the
/// statement's opcode with its modifiers, and its operands.
fn rewrite(line: &mut String, opcode: &str, edit: impl Fn(&str, &[&str]) -> String) {
    let Some(start) = line.find(opcode) else { return };
    let end = start + line[start..].find(';').expect("a statement ends on its line");
    let statement = &line[start..end];
    let (opcode, operands) = statement.split_once(char::is_whitespace).unwrap_or((statement, ""));
    let replacement = edit(opcode, &operands.split(',').map(str::trim).collect::<Vec<_>>());
    line.replace_range(start..=end, &replacement);
}

fn drop_all(lines: &mut [String], opcode: &str) {
    lines.iter_mut().for_each(|line| rewrite(line, opcode, |_, _| String::new()));
}

/// Makes the last mbarrier wait before each `opcode` pass at once.
fn drop_waits_before(lines: &mut [String], opcode: &str) {
    let mut is_armed = false;
    for line in lines.iter_mut().rev() {
        is_armed |= line.contains(opcode);
        if line.contains("mbarrier.try_wait") && std::mem::take(&mut is_armed) {
            rewrite(line, "mbarrier.try_wait", |_, operands| {
                format!("mov.pred {}, 1;", operands[0])
            });
        }
    }
}

fn change_arrival_counts(lines: &mut [String], change: i32) {
    for line in lines {
        rewrite(line, "mbarrier.init", |opcode, operands| {
            let [address, count] = operands else { panic!("{opcode} has two operands") };
            format!(
                "{{ .reg .b32 n; add.s32 n, {count}, {change}; max.s32 n, n, 1; {opcode} {address}, n; }}"
            )
        });
    }
}

const INPUTS: [Input; 2] = [Input::Fp8, Input::Bf16];
const RACE: Outcome = Outcome::Fault(FaultKind::Race);
const DEADLOCK: Outcome = Outcome::Fault(FaultKind::Deadlock);
/// Once a pipeline is out of step, what fails first depends on the order.
const DERAILED: &[Outcome] =
    &[Outcome::Wrong, RACE, DEADLOCK, Outcome::Fault(FaultKind::Undefined)];

#[test]
fn the_untouched_kernels_are_right() {
    for input in INPUTS {
        assert_eq!(run(input, 0, |_| ()), Outcome::Right);
    }
}

#[test]
fn a_dropped_wait_for_a_full_stage() {
    for input in INPUTS {
        assert_ptx_edit_shows(input, DERAILED, |lines| drop_waits_before(lines, "wgmma.mma_async"));
    }
}

#[test]
fn a_dropped_wait_for_a_free_stage() {
    for input in INPUTS {
        assert_ptx_edit_shows(input, DERAILED, |lines| {
            drop_waits_before(lines, "mbarrier::complete_tx")
        });
    }
}

#[test]
fn a_wrong_arrival_count() {
    for input in INPUTS {
        assert_ptx_edit_shows(input, &[DEADLOCK], |lines| change_arrival_counts(lines, 1));
        assert_ptx_edit_shows(input, DERAILED, |lines| change_arrival_counts(lines, -1));
    }
}

#[test]
fn a_wrong_swizzle() {
    for input in INPUTS {
        assert_map_edit_shows(input, &[Outcome::Wrong], |map| {
            map.dtype != DType::F32
                && std::mem::replace(&mut map.swizzle, Swizzle::None) != Swizzle::None
        });
    }
}

#[test]
fn a_stage_released_too_early() {
    // The mainloop releases a stage once all but the newest group are done. Now two may remain.
    assert_ptx_edit_shows(Input::Bf16, &[Outcome::Wrong], |lines| {
        for line in lines {
            rewrite(line, "wgmma.wait_group", |opcode, operands| {
                format!("{opcode} {};", 2 * operands[0].parse::<u32>().unwrap())
            });
        }
    });
}

#[test]
fn a_store_past_the_edge() {
    for input in INPUTS {
        assert_map_edit_shows(input, &[Outcome::Fault(FaultKind::OutOfBounds)], |map| {
            let is_output = map.dtype == DType::F32;
            map.sizes[1] += u64::from(is_output);
            is_output
        });
    }
}

#[test]
fn a_dropped_fence_or_wait_around_the_pipeline() {
    assert_ptx_edit_shows(Input::Fp8, &[RACE], |lines| drop_all(lines, "fence.proxy.async"));
    assert_ptx_edit_shows(Input::Fp8, &[RACE], |lines| drop_all(lines, "wgmma.wait_group"));
    assert_ptx_edit_shows(Input::Fp8, &[RACE], |lines| drop_all(lines, "cp.async.bulk.wait_group"));
    assert_ptx_edit_shows(Input::Fp8, &[RACE], |lines| drop_all(lines, "griddepcontrol.wait"));
}
