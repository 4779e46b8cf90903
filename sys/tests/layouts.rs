//! Our structures and constants against those that cuda-driver-sys generates from the header.

use std::mem::offset_of;

use cuda_driver_sys as theirs;
use vmpool_sys as ours;

macro_rules! same_layout {
    ($name:ident $(, $our_field:ident = $their_field:ident)*) => {
        assert_eq!(size_of::<ours::$name>(), size_of::<theirs::$name>(), stringify!($name));
        assert_eq!(align_of::<ours::$name>(), align_of::<theirs::$name>(), stringify!($name));
        $(assert_eq!(offset_of!(ours::$name, $our_field), offset_of!(theirs::$name, $their_field));)*
    };
}

macro_rules! same_values {
    ($($group:ident :: $name:ident),*) => {
        $(assert_eq!(ours::$name, theirs::$group::$name as u32, stringify!($name));)*
    };
}

#[test]
fn structures_and_handles_match() {
    same_layout!(CUmemLocation, type_ = type_, id = id);
    same_layout!(CUmemAccessDesc, location = location, flags = flags);
    same_layout!(
        CUmemAllocationProp,
        type_ = type_,
        requestedHandleTypes = requestedHandleTypes,
        location = location,
        win32HandleMetaData = win32HandleMetaData,
        allocFlags = reserved
    );
    same_layout!(CUresult);
    same_layout!(CUdevice);
    same_layout!(CUdeviceptr);
    same_layout!(CUmemGenericAllocationHandle);
    same_layout!(CUcontext);
    same_layout!(CUstream);
    same_layout!(CUevent);
}

#[test]
fn constants_match() {
    same_values!(
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
        CUevent_flags::CU_EVENT_DISABLE_TIMING,
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
        CUlimit::CU_LIMIT_STACK_SIZE,
        CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL,
        CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        CUmemorytype::CU_MEMORYTYPE_DEVICE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        CUstream_flags::CU_STREAM_NON_BLOCKING
    );
}

#[test]
fn result_codes_have_the_drivers_names() {
    use theirs::CUresult::*;
    for code in [
        CUDA_SUCCESS,
        CUDA_ERROR_INVALID_VALUE,
        CUDA_ERROR_OUT_OF_MEMORY,
        CUDA_ERROR_DEINITIALIZED,
        CUDA_ERROR_NO_DEVICE,
        CUDA_ERROR_NOT_READY,
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_FAILED,
        CUDA_ERROR_NOT_SUPPORTED,
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
        CUDA_ERROR_CAPTURED_EVENT,
    ] {
        let number = code as u32;
        assert_eq!(ours::CUresult(number).to_string(), format!("{code:?} ({number})"));
    }
}
