pub(crate) fn report_at_exit() {}
