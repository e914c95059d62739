from flashgen.runtime.torch_internals import is_traced as is_traced
