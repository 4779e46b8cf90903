//! Stands in for a function of the C library that must not be called from another frame.
//!
//! `dlsym` tells who asks by the return address, and `vfork` returns twice on one stack. So the
//! exported function *jumps* to the one that answers, and only assembly can promise that.

/// Exports `$name`, which passes its arguments to `$choose`, and then jumps to the function that this
/// returns. It may have up to six arguments, all of them integers or pointers.
macro_rules! export_jump {
    ($name:ident, $choose:ident) => {
        // SAFETY: it keeps the arguments, the stack and the return address as they came, with the stack
        // aligned for the call in between. So the result runs as if it had been called in its place.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "endbr64",
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9",
                "sub rsp, 8",
                "call {choose}",
                "add rsp, 8",
                "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp rax",
                choose = sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-64]!",
                "stp x0, x1, [sp, #16]",
                "stp x2, x3, [sp, #32]",
                "stp x4, x5, [sp, #48]",
                "bl {choose}",
                "mov x16, x0",
                "ldp x4, x5, [sp, #48]",
                "ldp x2, x3, [sp, #32]",
                "ldp x0, x1, [sp, #16]",
                "ldp x29, x30, [sp], #64",
                "br x16",
                choose = sym $choose,
            );
        }
    };
}

pub(crate) use export_jump;
