class UsageContext:
    LLM_CLASS = 1
