//! The names of the driver's calls.

macro_rules! calls {
    ($($variant:ident => $name:literal,)*) => {
        /// A [`Backend`](super::Backend) method, for counting calls and naming failures.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Call {
            $($variant,)*
        }

        impl Call {
            /// The driver function behind it.
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

calls! {
    MemoryInfo => "cuMemGetInfo",
    CardId => "cuDeviceGetUuid",
    CanAccessPeer => "cuDeviceCanAccessPeer",
    Reserve => "cuMemAddressReserve",
    Unreserve => "cuMemAddressFree",
    Create => "cuMemCreate",
    Release => "cuMemRelease",
    Export => "cuMemExportToShareableHandle",
    Import => "cuMemImportFromShareableHandle",
    Map => "cuMemMap",
    SetAccess => "cuMemSetAccess",
    Unmap => "cuMemUnmap",
    AllocateManaged => "cuMemAllocManaged",
    FreeManaged => "cuMemFree",
    Pin => "cuMemHostRegister",
    Unpin => "cuMemHostUnregister",
    CreateStream => "cuStreamCreate",
    DestroyStream => "cuStreamDestroy",
    StreamId => "cuStreamGetId",
    IsCapturing => "cuStreamIsCapturing",
    CaptureId => "cuStreamGetCaptureInfo",
    SynchronizeStream => "cuStreamSynchronize",
    Synchronize => "cuCtxSynchronize",
    CreateEvent => "cuEventCreate",
    DestroyEvent => "cuEventDestroy",
    Record => "cuEventRecord",
    Query => "cuEventQuery",
    SynchronizeEvent => "cuEventSynchronize",
    WaitEvent => "cuStreamWaitEvent",
    Upload => "cuMemcpyHtoDAsync",
    Download => "cuMemcpyDtoHAsync",
    Copy => "cuMemcpyDtoDAsync",
    Fill => "cuMemsetAsync",
    Prefetch => "cuMemPrefetchAsync",
    DeviceAttribute => "cuDeviceGetAttribute",
    FunctionAttribute => "cuFuncGetAttribute",
    GetLimit => "cuCtxGetLimit",
    SetLimit => "cuCtxSetLimit",
}

impl Call {
    /// Whether it moves the caller's data, and so is no cost of allocating.
    pub(crate) fn is_transfer(self) -> bool {
        matches!(self, Self::Upload | Self::Download | Self::Copy | Self::Fill | Self::Prefetch)
    }
}
