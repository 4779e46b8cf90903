//! Stand-ins for the pool's copy kernel and for those of `tests/common/kernels.ptx`, found by name in
//! any module.

use std::ffi::{CStr, c_char, c_uint, c_void};

use vmpool_sys::{CUresult, CUstream};

use crate::backend::host::Task;
use crate::backend::{Address, Code, Outcome, Pattern};
use crate::driver::{Driver, Out, export, require};

/// Holds its stream back until the host waits for it, however long that is.
const SPIN: usize = 1;
/// Writes its words. It refuses to check them first, which no task of the host backend can.
const EXCHANGE: usize = 2;
/// Copies its bytes, whatever the grid.
const COPY: usize = 3;

fn find(name: &CStr) -> Outcome<usize> {
    match name.to_bytes() {
        b"spin" => Ok(SPIN),
        b"exchange" => Ok(EXCHANGE),
        b"vmpool_copy" => Ok(COPY),
        _ => Err(Code::NOT_SUPPORTED),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(_module: usize) -> CUresult {
    CUresult::SUCCESS
}

export!(
    fn cuModuleLoadData(&mut self, module: Out<usize>, _image: *const c_void) -> Outcome {
        self.current().and_then(|_| module.set(self.fresh_number()))
    }

    fn cuModuleGetFunction(
        &mut self,
        function: Out<usize>,
        _module: usize,
        name: *const c_char,
    ) -> Outcome {
        // SAFETY: the caller passes a C string.
        function.set(find(unsafe { CStr::from_ptr(name) })?)
    }

    /// It names no options, since in C's calling convention a function may ignore its arguments.
    fn cuLibraryLoadData(&mut self, library: Out<usize>, _code: *const c_void) -> Outcome {
        library.set(self.fresh_number())
    }

    fn cuLibraryGetKernel(
        &mut self,
        kernel: Out<usize>,
        _library: usize,
        name: *const c_char,
    ) -> Outcome {
        // SAFETY: the caller passes a C string.
        kernel.set(find(unsafe { CStr::from_ptr(name) })?)
    }

    /// The first call in a context loads the kernel, which waits for the work outside captures.
    fn cuKernelGetFunction(&mut self, function: Out<usize>, kernel: usize) -> Outcome {
        let context = self.current()?;
        if self.context(context)?.kernels.insert(kernel) {
            let running = self.streams_where(|it| it.context == context && it.capture.is_none());
            running.into_iter().try_for_each(|stream| self.wait_for(stream))?;
        }
        function.set(kernel)
    }

    fn cuLaunchKernel(
        &mut self,
        function: usize,
        _grid_x: c_uint,
        _grid_y: c_uint,
        _grid_z: c_uint,
        _block_x: c_uint,
        _block_y: c_uint,
        _block_z: c_uint,
        _shared_bytes: c_uint,
        stream: CUstream,
        arguments: *const *const u64,
        _extra: *const c_void,
    ) -> Outcome {
        let stream = self.working_stream(stream)?;
        // SAFETY: the caller passes a pointer to each of the kernel's arguments, which are `u64`s.
        let argument = |index| unsafe { **arguments.add(index) };
        match function {
            SPIN => self
                .card_for(stream)
                .on(stream, |work, id, space| work.close_gate(id, space))
                .map(drop),
            EXCHANGE => {
                let [words, count, _expected, value, errors] = std::array::from_fn(argument);
                require(errors == 0, Code::NOT_SUPPORTED)?;
                if count == 0 {
                    return Ok(());
                }
                let (to, len) = (words as Address, 4 * count as usize);
                self.submit(stream, Task::Fill { to, len, with: Pattern::U32(value as u32) })
            }
            COPY => {
                let [to, from, len] = std::array::from_fn(|index| argument(index) as usize);
                self.submit(stream, Task::Copy { to, from, len })
            }
            _ => Err(Code::INVALID_HANDLE),
        }
    }
);
