//! Prints the one warpgroup matrix instruction that a kernel needs.

use crate::DType;

/// `wgmma` with FP32 accumulators over 64 rows and 32 bytes of K. FP32 inputs are read as TF32.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wgmma {
    pub input: DType,
    pub cols: u32,
    pub a_in_registers: bool,
    pub a_is_k_major: bool,
    pub b_is_k_major: bool,
}

impl Wgmma {
    /// A static member function `name(d, a, b, accumulate)`.
    pub fn member_function(&self, name: &str) -> String {
        let values = self.cols as usize / 2;
        let list = |range: std::ops::Range<usize>, item: &dyn Fn(usize) -> String| {
            range.map(item).collect::<Vec<_>>().join(", ")
        };
        let placeholders = |range| format!("{{{}}}", list(range, &|index| format!("%{index}")));
        let (a_parameter, a_operand, a_inputs, b_index) = if self.a_in_registers {
            let inputs = list(0..4, &|index| format!("\"r\"(a[{index}])"));
            ("const u32 (&a)[4]", placeholders(values..values + 4), inputs, values + 4)
        } else {
            ("u64 a", format!("%{values}"), "\"l\"(a)".into(), values + 1)
        };
        let (a_transposed, b_transposed) =
            (u8::from(!self.a_is_k_major), u8::from(!self.b_is_k_major));
        let transposes = match (self.input.size(), self.a_in_registers) {
            (2, true) => format!(", {b_transposed}"),
            (2, false) => format!(", {a_transposed}, {b_transposed}"),
            _ => String::new(),
        };
        let element = if self.input == DType::F32 { "tf32" } else { self.input.name() };
        format!(
            r#"    static DEVICE void {name}(f32 (&d)[{values}], {a_parameter}, u64 b, bool accumulate) {{
        asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{flag_index}, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n{cols}k{k}.f32.{element}.{element} "
                     "{accumulators}, {a_operand}, %{b_index}, p, 1, 1{transposes}; }}"
                     : {outputs}
                     : {a_inputs}, "l"(b), "r"(u32(accumulate)));
    }}
"#,
            flag_index = b_index + 1,
            cols = self.cols,
            k = 32 / self.input.size(),
            accumulators = placeholders(0..values),
            outputs = list(0..values, &|index| format!("\"+f\"(d[{index}])")),
        )
    }
}
