use super::*;
use crate::Error;

const HOPPER: (u32, u32) = (9, 0);

/// A kernel with this body, and room for this many blocks of 1,024 threads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Probe(pub String, pub u32);

impl Probe {
    pub fn storing(value: u32) -> Self {
        Self(format!("p.out[0] = to_f32(bf16{{{value}}});"), 1)
    }
}

impl KernelSpec for Probe {
    fn name(&self) -> String {
        "probe".into()
    }

    fn source(&self) -> String {
        format!(
            "#include \"ptx/convert.cuh\"\nstruct Parameters {{ f32* out; }};\n\
             DEVICE void body(const Parameters& p) {{\n{}\n}}\n{}",
            self.0,
            entry_point("probe", 1024, self.1, "body")
        )
    }
}

#[test]
fn compiles_machine_code_with_a_report() {
    let artifact = compile(&Probe::storing(1), HOPPER, BuildOptions::default()).unwrap();
    assert!(artifact.cubin.starts_with(b"\x7fELF") && artifact.ptx.is_empty());
    assert!(artifact.log.contains("sm_90a"), "{}", artifact.log);
    let report = artifact.report().unwrap();
    assert!(report.is_clean() && (1..=64).contains(&report.registers), "{report:?}");
}

#[test]
fn stops_at_ptx_with_source_lines() {
    let options = BuildOptions { ptx_only: true, ..BuildOptions::default() };
    let artifact = compile(&Probe::storing(1), HOPPER, options).unwrap();
    assert!(artifact.ptx.contains(".target sm_90a") && artifact.ptx.contains(".loc"));
    assert!(artifact.cubin.is_empty() && artifact.report().is_none());
}

#[test]
fn bounded_waits_reach_the_source_and_errors_carry_the_log() {
    let kernel = Probe("#ifndef FERROGEMM_BOUNDED_WAITS\n#error unbounded\n#endif".into(), 1);
    let error = compile(&kernel, HOPPER, BuildOptions::default()).unwrap_err();
    assert!(matches!(&error, Error::Compile { log, .. } if log.contains("unbounded")), "{error}");
    let options = BuildOptions { bounded_waits: true, ..BuildOptions::default() };
    compile(&kernel, HOPPER, options).unwrap();
}

#[test]
fn spills_are_reported() {
    let body = "f32 held[96]; volatile f32* memory = p.out;
        UNROLL for (int i = 0; i < 96; ++i) held[i] = memory[i];
        UNROLL for (int i = 0; i < 96; ++i) memory[i] = held[95 - i];";
    let artifact = compile(&Probe(body.into(), 2), HOPPER, BuildOptions::default()).unwrap();
    let report = artifact.report().unwrap();
    assert!(report.spill_bytes > 0 && report.stack_bytes > 0 && !report.is_clean(), "{report:?}");
}

#[test]
fn serialised_wgmma_is_reported() {
    // The accumulator is read while the first instruction is in flight.
    let body = r#"f32 d[4] = {};
        const auto multiply = [&] {
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
                         " {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(u64(p.out)));
        };
        asm volatile("wgmma.fence.sync.aligned;");
        multiply();
        d[0] *= p.out[1];
        multiply();
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
        p.out[threadIdx.x] = d[0] + d[3];"#;
    let artifact = compile(&Probe(body.into(), 1), HOPPER, BuildOptions::default()).unwrap();
    let report = artifact.report().unwrap();
    assert!(report.serializes_wgmma() && !report.is_clean(), "{}", artifact.log);
}
