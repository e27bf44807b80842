StatLoggerBase = object
