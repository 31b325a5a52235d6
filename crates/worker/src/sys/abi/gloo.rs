//! The functions of Gloo, and of torch's backend for it, that are hooked or called.

late_bound! { c"libtorch_cpu.so";
    abort_wait_send(buffer: usize) -> ()
        = "_ZN4gloo9transport3tcp13UnboundBuffer13abortWaitSendEv";
    abort_wait_recv(buffer: usize) -> ()
        = "_ZN4gloo9transport3tcp13UnboundBuffer13abortWaitRecvEv";
}

pub const ENQUEUE: &str = "_ZN4c10d16ProcessGroupGloo7enqueueEN3c1013intrusive_ptrINS0_9AsyncWorkENS1_6detail34intrusive_target_default_null_typeIS3_EEEE";
pub const EXECUTE: &str = "_ZN4c10d16ProcessGroupGloo9AsyncWork7executeERKN3c1013intrusive_ptrIS1_NS2_6detail34intrusive_target_default_null_typeIS1_EEEE";
pub const FINISH: &str = "_ZN4c10d16ProcessGroupGloo9AsyncWork14finishWorkGlooEv";
pub const FINISH_WITH_ERROR: &str = "_ZN4c10d16ProcessGroupGloo9AsyncWork19finishWorkGlooErrorERKNSt15__exception_ptr13exception_ptrE";
pub const WORK_WAIT: &str = "_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE";
pub const FINALIZE_BACKWARD: &str = "_ZN4c10d7Reducer17finalize_backwardEv";
pub const NEW_BUFFER: &str =
    "_ZN4gloo9transport3tcp13UnboundBufferC1ERKSt10shared_ptrINS1_7ContextEEPvm";
pub const SEND_COMPLETED: &str = "_ZN4gloo9transport3tcp13UnboundBuffer20handleSendCompletionEi";
pub const RECV_COMPLETED: &str = "_ZN4gloo9transport3tcp13UnboundBuffer20handleRecvCompletionEi";
pub const WAIT_SEND: &str =
    "_ZN4gloo9transport3tcp13UnboundBuffer8waitSendEPiNSt6chrono8durationIlSt5ratioILl1ELl1000EEEE";
pub const WAIT_RECV: &str =
    "_ZN4gloo9transport3tcp13UnboundBuffer8waitRecvEPiNSt6chrono8durationIlSt5ratioILl1ELl1000EEEE";
